//! dbweir: an eBPF admission gate that keeps a database answering under overload.

mod admission;
mod cli;
mod config;
mod daemon;
mod kernel;
mod metrics;
mod snapshot;

use std::process::ExitCode;

fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("dbweir: {error:#}");
            ExitCode::FAILURE
        }
    }
}
