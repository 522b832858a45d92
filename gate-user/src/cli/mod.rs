//! The command line.

mod run;
mod status;

use anyhow::Result;
use clap::{Parser, Subcommand};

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
}

pub fn run() -> Result<()> {
    match Cli::parse().command {
        Command::Run(args) => run::run(args),
        Command::Status(args) => status::run(&args),
    }
}
