//! Builds for arm64, and runs the kernel's tests in an emulated guest with Debian's programs.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    guest::{Architecture, Kernel},
    kernel::{self, Guests, Source},
    setup, shell, test,
};

pub const TARGET: &str = "aarch64-unknown-linux-gnu";
const PACKAGES: &str = "linux-image-cloud-arm64,postgresql-15,busybox-static,bash,iproute2,openssl,\
                        util-linux,libc-bin,libelf1";
/// What libbpf links, as the linker names it and as Debian has it.
const LIBRARIES: [(&str, &str); 2] = [
    ("libelf.so", "usr/lib/aarch64-linux-gnu/libelf.so.1"),
    ("libz.so", "lib/aarch64-linux-gnu/libz.so.1"),
];

pub fn test(cpus: u32, filter: Option<&str>) -> Result<()> {
    setup::install_essentials()?;
    setup::install_cross_tools()?;
    let root = debian()?;
    let cross = |mut cargo: Command| {
        cargo.args(["--target", TARGET]).env("LIBBPF_SYS_LIBRARY_PATH", root.join("link"));
        cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
        cargo
    };
    shell::run(&mut cross(shell::cargo_build()))?;
    let binary = shell::target_dir()?.join(TARGET).join("release/dbweir");
    let mut cargo = shell::cargo();
    cargo.args(["test", "--package=tests"]);
    let tests = test::build_kernel_tests(cross(cargo))?;
    let source = Source { root: &root, architecture: Architecture::Arm64 };
    let guests = Guests { source, binary: &binary, cpus, filter };
    let kernels = [Kernel::unpacked_in(&root)?];
    kernel::report(guests.boot(&kernels, None)?)?;
    kernel::report(guests.boot(&kernels, Some(&tests))?)
}

/// Debian's files for arm64: unpacked once, and never run on this machine.
fn debian() -> Result<PathBuf> {
    let root = shell::target_dir()?.join("arm64");
    let link = root.join("link");
    if !link.exists() {
        eprintln!("Unpacking Debian 12 for arm64, as root");
        let scratch = tempfile::tempdir_in(shell::target_dir()?)?;
        let tarball = scratch.path().join("debian.tar");
        let mut command = programs::as_root(&[]);
        command.args([
            "mmdebstrap",
            "--variant=extract",
            "--architectures=arm64",
            "--skip=check/qemu",
        ]);
        shell::run(command.args(["--include", PACKAGES, "bookworm"]).arg(&tarball))?;
        fs::create_dir_all(&root)?;
        shell::run(
            Command::new("tar").args(["--exclude=./dev", "-xf"]).arg(tarball).current_dir(&root),
        )?;
        fs::create_dir(&link)?;
        for (name, file) in LIBRARIES {
            symlink(Path::new("..").join(file), link.join(name))?;
        }
    }
    Ok(root)
}
