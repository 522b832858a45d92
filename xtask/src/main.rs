//! Sets up, builds, and runs the tests and the measurements. It builds without the eBPF toolchain.

mod arm64;
mod guest;
mod kernel;
mod measure;
mod package;
mod servers;
mod setup;
mod shell;
mod systemd;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use measure::Arguments;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
struct Cli {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Install what is missing to build and test dbweir
    Setup,
    /// Overload a throw-away PostgreSQL in two ways, without the gate and with it
    Demo(Arguments),
    /// Run the unit tests, then the real binary against real databases
    Test(test::Options),
    /// Score the gate and its alternatives in ten outages
    Drills(Arguments),
    /// Measure the gate against no gate, and against its targets
    Bench(Arguments),
    /// Check transactions through kills, freezes, reloads, restarts and packet loss
    Abuse(Arguments),
    /// Offer a server queries in open loop, each on a new connection or over a pool
    Load(Arguments),
    /// Make a .deb, an .rpm and a tarball in target/package
    Package,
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
        Task::Package => package::run(),
        Task::Test(options) => test::run(&options),
        Task::Bench(Arguments { words }) if words == ["--queue"] => {
            shell::run(shell::cargo().args(["bench", "--package=dbweir", "--bench=queue"]))
        }
        Task::Bench(_) => {
            setup::install_services()?;
            setup::install_drivers()?;
            setup::install_peers().and_then(|()| measure::run())
        }
        Task::Drills(_) => setup::install_peers().and_then(|()| measure::run()),
        Task::Demo(_) | Task::Abuse(_) | Task::Load(_) => measure::run(),
    }
}
