//! Runs every test.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use programs::Run;

use crate::{arm64, guest, kernel, package, servers::Server, setup, shell, systemd};

/// The lab's loads run in real time, and a busy machine can upset one. So many tests may fail once,
/// if each then passes so many times in a row.
const MAX_UNSTEADY: usize = 2;
const RERUNS: u32 = 3;
/// Tests with these in their names guard data or secrets, and must never fail, however seldom.
const STRICT: [&str; 8] = [
    "abuse::",
    "cancels::",
    "crashes::",
    "downgrades::",
    "kills::",
    "libssl::",
    "replay::",
    "statements::",
];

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
    /// Instead, install these servers from conda-forge, and run their tests. It takes micromamba
    #[arg(long, value_name = "SERVERS", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["kernel", "arm64", "systemd"])]
    on: Vec<Server>,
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
    if !options.on.is_empty() {
        return on_other_servers(&options.on, &binary, filter);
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
    run_in_the_lab(&[shell::naming(binary)], filter.as_slice())
}

fn on_other_servers(servers: &[Server], binary: &Path, filter: Option<&str>) -> Result<()> {
    let installed = servers.iter().map(|server| server.install()).collect::<Result<Vec<_>>>()?;
    setup::install_services()?;
    setup::install_drivers()?;
    let listed =
        cargo_test().args(["--test=gate", "--", "--list"]).stderr(Stdio::inherit()).run()?;
    let all = Vec::from_iter(listed.lines().filter_map(|line| line.strip_suffix(": test")));
    let mut names = Vec::new();
    for server in servers {
        names.extend(server.pick_tests(&all)?);
    }
    let filter = filter.unwrap_or_default();
    names.retain(|name| name.contains(filter));
    ensure!(!names.is_empty(), "these servers have no test whose name contains {filter}");

    let mut settings = vec![shell::naming(binary)];
    settings.extend(installed.iter().map(|server| server.setting.clone()));
    run_in_the_lab(&settings, &[&["--exact"], &names[..]].concat())
}

/// Runs the tests that `selection` picks, as root, with these `NAME=VALUE`s.
fn run_in_the_lab(settings: &[String], selection: &[&str]) -> Result<()> {
    // Cargo builds as the user, and starts only the finished tests through the runner.
    let as_root = runner(&programs::root_prefix(settings));
    let in_the_lab = |words: &[&str]| {
        let mut command = cargo_test();
        command.args([&as_root, "--test=gate", "--", "--test-threads=1"]).args(words);
        command
    };
    let failed = failures(in_the_lab(selection))?;
    let is_strict = |name: &String| STRICT.iter().any(|part| name.contains(part));
    let names = failed.join(", ");
    ensure!(failed.len() <= MAX_UNSTEADY && !failed.iter().any(is_strict), "these failed: {names}");
    if !failed.is_empty() {
        (0..RERUNS).try_for_each(|_| shell::run(in_the_lab(&["--exact"]).args(&failed)))?;
        eprintln!("UNSTEADY: these failed once, and then passed {RERUNS} times in a row: {names}");
    }
    Ok(())
}

/// Runs tests in plain view, and gives the names of those that fail.
fn failures(mut tests: Command) -> Result<Vec<String>> {
    let (mut tests, mut failed) = (tests.stdout(Stdio::piped()).spawn()?, Vec::new());
    let mut has_ended = false;
    for line in BufReader::new(tests.stdout.take().context("there is no pipe")?).lines() {
        let line = line?;
        println!("{line}");
        has_ended |= line.starts_with("test result: ");
        let name = line.strip_prefix("test ").and_then(|it| it.strip_suffix(" ... FAILED"));
        failed.extend(name.map(String::from));
    }
    let status = tests.wait()?;
    ensure!(has_ended && status.success() == failed.is_empty(), "the tests broke off ({status})");
    Ok(failed)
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
