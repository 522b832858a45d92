//! Sets up, tests, demonstrates and measures dbweir. It builds without the eBPF toolchain.

mod abuse;
mod bad_query;
mod bench;
mod demo;
mod guest;
mod kernel;
mod load;
mod package;
mod setup;
mod shell;
mod storm;
mod systemd;
mod table;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
struct Cli {
    /// Set by the run that has built the binary, for the run that it starts as root
    #[arg(long, hide = true)]
    built: bool,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Install what is missing to build and test dbweir
    Setup,
    /// Overload a throw-away PostgreSQL in two ways, without the gate and with it
    Demo(demo::Options),
    /// Run the unit tests, then the real binary against real databases
    Test(test::Options),
    /// Measure the gate against no gate, and against its targets
    Bench(bench::Options),
    /// Check transactions through kills, freezes, reloads, restarts and packet loss
    Abuse(abuse::Options),
    /// Offer a server queries in open loop, each on a new connection or over a pool
    Load(load::Options),
    /// Make a .deb, an .rpm and a tarball in target/package
    Package,
    /// Started by the bench
    #[command(subcommand, hide = true)]
    Stopwatch(bench::Stopwatch),
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    match cli.task {
        Task::Setup => setup::run(),
        Task::Load(options) => load::run(options),
        Task::Stopwatch(stopwatch) => stopwatch.run(),
        Task::Package => package::run(),
        Task::Test(options) => test::run(&options),
        Task::Bench(options) if options.queue => {
            shell::run(shell::cargo().args(["bench", "--package=dbweir", "--bench=queue"]))
        }
        Task::Bench(options) if options.list => bench::list(&options),
        Task::Bench(options) if !cli.built => {
            bench::prepare(&options)?;
            shell::rerun_as_root(&shell::build()?)
        }
        Task::Demo(_) | Task::Abuse(_) if !cli.built => shell::rerun_as_root(&shell::build()?),
        Task::Abuse(options) => abuse::run(&options),
        Task::Demo(options) => demo::run(&options),
        Task::Bench(options) => bench::run(&options),
    }
}
