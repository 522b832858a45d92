//! Finds and runs programs. It needs no system library, so that `xtask` builds on a bare machine.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

/// Names the binary to run, in place of the workspace's release build.
pub const BINARY_VARIABLE: &str = "DBWEIR_BIN";

/// Debian's own, which sees Debian's packages whatever else is on the path.
pub const PYTHON: &str = "/usr/bin/python3";

/// Of each throw-away cluster.
pub const SUPERUSER: &str = "postgres";
pub const PASSWORD: &str = "throw-away";

pub trait Run {
    /// Runs to the end, which must be a success, and returns the standard output.
    fn run(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<String> {
        let line = describe(self);
        let output = self.output().with_context(|| format!("cannot run `{line}`"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`{line}` failed ({}): {}",
            output.status,
            complaint.trim()
        );
        Ok(String::from_utf8(output.stdout)?)
    }
}

/// The command as someone would type it.
pub fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// The words that run what follows them as root, with the `DBWEIR_` variables and these `NAME=VALUE`s.
pub fn root_prefix(settings: &[String]) -> Vec<String> {
    let sudo = (!geteuid().is_root()).then(|| "sudo".into());
    let own = env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let own = own.filter(|setting| setting.starts_with("DBWEIR_"));
    sudo.into_iter().chain(["env".into()]).chain(own).chain(settings.iter().cloned()).collect()
}

pub fn as_root(settings: &[String]) -> Command {
    let words = root_prefix(settings);
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("it is inside the workspace")
}

pub fn binary() -> Result<PathBuf> {
    let built = || workspace().join("target/release/dbweir");
    let path = env::var_os(BINARY_VARIABLE).map_or_else(built, PathBuf::from);
    path.canonicalize()
        .with_context(|| format!("{} is missing: run `cargo build --release`", path.display()))
}

pub fn jar(name: &str) -> PathBuf {
    format!("/usr/share/java/{name}.jar").into()
}

/// Where npm installs node-postgres.
pub fn npm_prefix() -> PathBuf {
    workspace().join("target/drivers")
}

/// The folder that `DBWEIR_POSTGRES` names, or else that of the newest server that is installed.
pub fn postgres_bin() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("DBWEIR_POSTGRES") {
        return Some(chosen.into());
    }
    let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
    let (_, bin) = versions
        .filter_map(|entry| {
            let major: u32 = entry.file_name().to_str()?.parse().ok()?;
            Some((major, entry.path().join("bin")))
        })
        .filter(|(_, bin)| bin.join("postgres").exists())
        .max()?;
    Some(bin)
}
