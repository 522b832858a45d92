//! Builds and starts the program that demonstrates and measures dbweir.

use std::{env, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};
use clap::Args;
use programs::BINARY_VARIABLE;

use crate::shell;

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Arguments {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pub words: Vec<String>,
}

/// Replaces this process. The program is given this one's own arguments.
pub fn run() -> Result<()> {
    let binary = shell::build()?;
    shell::run(shell::cargo().args(["build", "--quiet", "--package=measure"]))?;
    let mut command = Command::new(env::current_exe()?.with_file_name("measure"));
    let error = command.env(BINARY_VARIABLE, binary).args(env::args_os().skip(1)).exec();
    Err(error).context("cannot run the measurements")
}
