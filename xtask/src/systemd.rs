//! Boots a small Debian under qemu, and takes the package through its life under real systemd.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use programs::Run;

use crate::{
    guest::{self, Architecture, Kernel, Machine},
    setup, shell,
};

/// The commit of the release that is upgraded from.
const RELEASED: &str = "25f4656";

const PACKAGES: &str = "systemd-sysv,dbus,kmod,procps,jq,libelf1,postgresql";
const KERNEL_SERIES: &str = "6.1";

/// The script runs as a service of its own, so that all else is as on any host.
const UNIT: &str = "[Unit]
After=multi-user.target postgresql.service
[Service]
ExecStart=/bin/bash /test/guest.sh
ExecStopPost=/usr/bin/systemctl poweroff --force --force
StandardOutput=tty
TTYPath=/dev/ttyS0
";

pub fn test(deb: &Path) -> Result<()> {
    setup::install_emulators()?;
    setup::install_bootstrappers()?;
    let cache = shell::target_dir()?.join("systemd");
    fs::create_dir_all(&cache)?;
    let kernel = Kernel::fetch_ends(KERNEL_SERIES)?.pop().context("there is no kernel")?;

    let scratch = tempfile::tempdir_in(&cache)?;
    let (added, disk) = (scratch.path().join("added"), scratch.path().join("disk"));
    let (test, units) = (added.join("test"), added.join("etc/systemd/system"));
    [&test, &units].into_iter().try_for_each(fs::create_dir_all)?;
    fs::write(units.join("test.service"), UNIT)?;
    fs::write(test.join("guest.sh"), include_str!("systemd/guest.sh"))?;
    fs::write(test.join("manual.sh"), manuals_commands()?)?;
    fs::copy(released(&cache)?, test.join("old.deb"))?;
    fs::copy(deb, test.join("new.deb"))?;
    for name in ["inet_diag", "tcp_diag"] {
        fs::copy(kernel.module(name)?, test.join(name).with_extension("ko"))?;
    }
    // Only root can give the files their owners.
    let fill = r#"mkdir root && tar -xf "$1" -C root && cp -r added/. root &&
                  mkfs.ext4 -q -d root disk 2G; status=$?; rm -rf root; chmod a+r disk; exit $status"#;
    let mut command = programs::as_root(&["LC_ALL=C".into()]);
    shell::run(command.args(["sh", "-c", fill, "sh"]).arg(debian(&cache)?).current_dir(&scratch))?;

    // Debian's kernels for virtual machines need no module for NVMe.
    let drive = format!("file={},format=raw,if=none,id=disk,snapshot=on", disk.display());
    let options = "root=/dev/nvme0n1 rw systemd.wants=test.service systemd.getty_auto=no";
    let machine = Machine { architecture: Architecture::Amd64, cpus: guest::CPUS };
    machine.boot(&kernel, &["-drive", &drive, "-device", "nvme,serial=1,drive=disk"], options)
}

/// The lines of the manual's examples that an operator would type.
fn manuals_commands() -> Result<String> {
    let mut commands = String::new();
    for page in ["rollout", "configuration"] {
        let text = fs::read_to_string(programs::workspace().join(format!("docs/{page}.md")))?;
        let lines = text.lines().map(|line| line.trim().trim_start_matches("sudo "));
        let is_typed = |line: &&str| line.starts_with("dbweir ") || line.starts_with("systemctl ");
        commands.extend(lines.filter(is_typed).flat_map(|line| [line, "\n"]));
    }
    Ok(commands)
}

/// A tarball of Debian's files, made once.
fn debian(cache: &Path) -> Result<PathBuf> {
    let (tarball, partial) = (cache.join("debian.tar"), cache.join("partial.tar"));
    if !tarball.exists() {
        eprintln!("Bootstrapping Debian 12, as root");
        let mut command = programs::as_root(&["LC_ALL=C".into()]);
        command.args(["mmdebstrap", "--variant=essential", "--include", PACKAGES, "bookworm"]);
        shell::run(command.arg(&partial))?;
        fs::rename(partial, &tarball)?;
    }
    Ok(tarball)
}

/// The last release's package, as its own source builds it.
fn released(cache: &Path) -> Result<PathBuf> {
    let (deb, source) = (cache.join(format!("{RELEASED}.deb")), cache.join(RELEASED));
    if !deb.exists() {
        eprintln!("Building the release of commit {RELEASED}");
        fs::create_dir_all(&source)?;
        let mut export = Command::new("sh");
        export.args(["-c", r#"git archive "$1" | tar -x -C "$2""#, "sh", RELEASED]).arg(&source);
        export.current_dir(programs::workspace()).run()?;
        let mut cargo = shell::cargo();
        cargo.args(["xtask", "package"]).env_remove(programs::BINARY_VARIABLE);
        let made = cargo.current_dir(&source).env_remove("CARGO_TARGET_DIR").run()?;
        fs::copy(made.lines().find(|it| it.ends_with(".deb")).context("it made no .deb")?, &deb)?;
        fs::remove_dir_all(source)?;
    }
    Ok(deb)
}
