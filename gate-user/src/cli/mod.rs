//! The command line.

mod run;
mod status;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};

use crate::{config, daemon::control, kernel::quota::Quotas};

/// An admission gate that keeps a database answering under overload
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon in the foreground
    Run(run::Args),
    /// Show what each gate is doing; exits 0 if all are attached
    Status(status::Args),
    /// Undo the CPU quotas that a crashed daemon has left
    Restore(Daemon),
}

#[derive(clap::Args)]
struct Daemon {
    /// Where the daemon listens
    #[arg(long, value_name = "PATH", default_value = config::CONTROL_SOCKET)]
    control_socket: PathBuf,
}

pub fn run() -> Result<()> {
    match Cli::parse().command {
        Command::Run(args) => run::run(args),
        Command::Status(args) => status::run(&args),
        Command::Restore(Daemon { control_socket }) => {
            ensure!(
                !control::is_served(&control_socket),
                "the daemon is running, and restores its quotas itself when it stops"
            );
            Quotas::recover(&control_socket).map(drop)
        }
    }
}
