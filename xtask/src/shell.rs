//! Running cargo, and other programs in plain view.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use programs::{BINARY_VARIABLE, describe, workspace};

use crate::setup;

/// The one that this program is in, wherever that has been put.
pub fn target_dir() -> Result<PathBuf> {
    let this = env::current_exe()?;
    Ok(this.ancestors().nth(2).context("xtask is not in a target directory")?.into())
}

pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace());
    // `cargo run` set these for xtask. Build scripts that watch them would run again for nothing.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

pub fn cargo_build() -> Command {
    let mut command = cargo();
    command.args(["build", "--release", "--package", "dbweir"]);
    command
}

/// Runs a command in plain view, to a successful end.
pub fn run(command: &mut Command) -> Result<()> {
    let line = describe(command);
    let status = command.status().with_context(|| format!("cannot run `{line}`"))?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(())
}

/// The setting that makes the lab run this binary.
pub fn naming(binary: &Path) -> String {
    format!("{BINARY_VARIABLE}={}", binary.display())
}

/// Sets up, then builds the release binary, unless the environment names another to use.
pub fn build() -> Result<PathBuf> {
    setup::install_essentials()?;
    if env::var_os(BINARY_VARIABLE).is_some() {
        return programs::binary();
    }
    run(&mut cargo_build())?;
    Ok(target_dir()?.join("release/dbweir"))
}
