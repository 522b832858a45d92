//! Runs every test.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::Result;
use clap::{Args, value_parser};
use programs::Run;

use crate::{arm64, guest, kernel, package, setup, shell, systemd};

#[derive(Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Instead, boot Debian's kernels under qemu, as in 6.1,6.12 or 6.1.0-47. The newest of each
    /// series runs the tests, and the oldest must load every program
    #[arg(long, value_name = "SERIES", value_delimiter = ',')]
    kernel: Vec<String>,
    /// Give each guest so many CPUs, and its database all but one of them
    #[arg(long, default_value_t = guest::CPUS, value_parser = value_parser!(u32).range(2..))]
    cpus: u32,
    /// Only load the programs, on the newest kernels too
    #[arg(long, requires = "kernel")]
    load_only: bool,
    /// Instead, build for arm64, and run the kernel's tests there under qemu
    #[arg(long, conflicts_with_all = ["kernel", "systemd"])]
    arm64: bool,
    /// Instead, boot a small Debian, and upgrade, use and purge the package under its systemd
    #[arg(long, conflicts_with_all = ["kernel", "filter"])]
    systemd: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let filter = options.filter.as_deref();
    if options.arm64 {
        return arm64::test(options.cpus, filter);
    }
    let binary = shell::build()?;
    if options.systemd {
        return systemd::test(&package::build(&binary)?.deb);
    }
    if options.kernel.is_empty() {
        return on_this_kernel(&binary, filter);
    }
    let tests = (!options.load_only).then(|| build_kernel_tests(cargo_test())).transpose()?;
    kernel::test(&options.kernel, options.cpus, &binary, tests.as_deref(), filter)
}

fn on_this_kernel(binary: &Path, filter: Option<&str>) -> Result<()> {
    setup::install_services()?;
    setup::install_drivers()?;
    setup::install_checkers()?;
    package::build(binary)?;
    shell::run(cargo_test().args(filter).args(["--lib", "--bins"]))?;

    // Cargo builds as the user, and starts only the finished tests through the runner.
    let as_root = runner(&programs::root_prefix(&[shell::naming(binary)]));
    shell::run(cargo_test().args(filter).args([&as_root, "--test=*", "--", "--test-threads=1"]))
}

pub fn build_kernel_tests(mut cargo: Command) -> Result<PathBuf> {
    // With this for a runner, cargo prints the program's path and does not start it.
    let echo = runner(&["echo".into()]);
    Ok(cargo.args([&echo, "--test=kernel"]).stderr(Stdio::inherit()).run()?.trim().into())
}

/// All runs select the same packages, so that they share one build.
fn cargo_test() -> Command {
    let mut command = shell::cargo();
    command.args(["test", "--workspace", "--exclude", "gate-ebpf"]);
    command
}

fn runner(words: &[String]) -> String {
    format!("--config=target.'cfg(all())'.runner = {words:?}")
}
