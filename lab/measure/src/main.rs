//! Demonstrates and measures dbweir in the lab. `cargo xtask` builds it, and passes its arguments on.

mod abuse;
mod bad_query;
mod bench;
mod capacity;
mod demo;
mod drills;
mod load;
mod storm;
mod table;

use std::{env, os::unix::process::CommandExt, process::ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use nix::unistd::geteuid;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Demo(demo::Options),
    Drills(drills::Options),
    Bench(bench::Options),
    Abuse(abuse::Options),
    Load(load::Options),
    /// Started by the bench
    #[command(subcommand, hide = true)]
    Stopwatch(bench::Stopwatch),
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Load(options) => load::run(options),
        Task::Stopwatch(stopwatch) => stopwatch.run(),
        Task::Bench(options) if options.list => bench::list(&options),
        _ if !geteuid().is_root() => rerun_as_root(),
        Task::Abuse(options) => abuse::run(&options),
        Task::Demo(options) => demo::run(&options),
        Task::Drills(options) => drills::run(&options),
        Task::Bench(options) => bench::run(&options),
    }
}

fn rerun_as_root() -> Result<()> {
    eprintln!(
        "The lab makes cgroups and network namespaces and loads eBPF, so it runs under sudo."
    );
    // Made by root, it would be more than `cargo clean` can remove.
    std::fs::create_dir_all(programs::workspace().join(bench::plot::USUAL_DIR))?;
    let mut command = programs::as_root(&[]);
    let error = command.arg(env::current_exe()?).args(env::args_os().skip(1)).exec();
    Err(error).context("cannot run the lab as root")
}
