//! The command line.

mod doctor;
mod run;
mod status;
mod throttle;
mod top;
mod why;

use std::{
    fs,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::{
    config::{self, Config},
    daemon::{
        Certificate,
        control::{self, Request},
    },
    kernel::{quota::Quotas, weight},
};

/// An admission gate that keeps a database answering under overload
#[derive(Parser)]
#[command(name = "dbweir", version)]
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
    /// Watch which statements and clients use the CPUs
    Top(top::Args),
    /// Tell what caused the present overload, and the last ones
    Why(why::Args),
    /// Cap or block a shape, a user, an application or an address, for a while
    Throttle(throttle::Args),
    /// Change tunables until the next reload, even across restarts; `set mode=observe` is the off switch
    Set {
        /// Of mode, refuse, limit, max_connections, target, drop_mode, grace_count and newest_first
        ///
        /// mode=enforce or observe: observe touches nothing, and only counts.
        ///
        /// refuse=connections or statements: what may be refused under overload.
        ///
        /// limit=auto, or a number up to 8192: how many may be served at once.
        ///
        /// max_connections=auto, or a number: the connections that the server allows ordinary users.
        ///
        /// target=1ms to 1s: how long new connections wait under overload.
        ///
        /// drop_mode=jump, slow or both: how shedding starts. Only jump spares bursts.
        ///
        /// grace_count=1 to 1000: CoDel's steps before its first drop.
        ///
        /// newest_first=true or false: who is let in first under overload.
        #[arg(required = true, value_name = "KEY=VALUE")]
        settings: Vec<String>,
        /// The gate to change [default: all]
        #[arg(long, value_name = "NAME")]
        gate: Option<String>,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Apply the config file again; a bad one changes nothing
    Reload(Daemon),
    /// Check a config file, and the certificates that it names
    Check { file: PathBuf },
    /// Check that this host can run a gate, and find servers worth gating
    Doctor(doctor::Args),
    /// Undo the CPU quotas and weights that a crashed daemon has left
    Restore(Daemon),
    /// Put CPU weights back when the daemon that started this stops
    #[command(hide = true)]
    Guard,
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Generate { dir: PathBuf },
}

#[derive(clap::Args)]
struct Daemon {
    /// Where the daemon listens
    #[arg(long, value_name = "PATH", default_value = config::CONTROL_SOCKET)]
    control_socket: PathBuf,
}

impl Daemon {
    fn ask<T: serde::de::DeserializeOwned>(&self, request: &Request) -> Result<T> {
        control::ask(&self.control_socket, request)
    }

    /// Asks for a change, and prints what came of it.
    fn change(&self, request: &Request) -> Result<()> {
        print(&self.ask::<Vec<String>>(request)?.join("\n"))
    }
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn run() -> Result<()> {
    match Cli::parse().command {
        Command::Run(args) => run::run(args),
        Command::Status(args) => status::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Why(args) => why::run(&args),
        Command::Throttle(args) => throttle::run(args),
        Command::Set { settings, gate, daemon } => {
            daemon.change(&Request::Set { gate, settings: pairs(&settings)? })
        }
        Command::Reload(daemon) => daemon.change(&Request::Reload),
        Command::Check { file } => check(&file),
        Command::Doctor(args) => doctor::run(&args),
        Command::Restore(Daemon { control_socket }) => {
            ensure!(
                !control::is_served(&control_socket),
                "the daemon is running, and restores its quotas itself when it stops"
            );
            weight::recover(&control_socket).and(Quotas::recover(&control_socket).map(drop))
        }
        Command::Guard => crate::daemon::guard(),
        Command::Generate { dir } => generate(&dir),
    }
}

/// Takes `key=value`, and `key value` too.
fn pairs(words: &[String]) -> Result<Vec<(String, String)>> {
    let (mut words, mut pairs) = (words.iter(), Vec::new());
    while let Some(word) = words.next() {
        let pair = word.split_once('=').or_else(|| Some((word.as_str(), words.next()?.as_str())));
        let (key, value) =
            pair.with_context(|| format!("{word:?} has no value; write it as KEY=VALUE"))?;
        pairs.push((key.into(), value.into()));
    }
    Ok(pairs)
}

fn check(file: &Path) -> Result<()> {
    let config = Config::load(file)?;
    config.gates.iter().try_for_each(|gate| Certificate::load(gate).map(drop))?;
    let gates: Vec<_> = config
        .gates
        .iter()
        .map(|gate| format!("\"{}\" on port {}", gate.name(), gate.port()))
        .collect();
    let gates = if gates.is_empty() { "none".into() } else { gates.join(", ") };
    config.warnings.iter().for_each(|warning| eprintln!("dbweir: warning: {warning}"));
    print(&format!("The config is valid. Its gates: {gates}."))
}

fn generate(dir: &Path) -> Result<()> {
    let [man, completions] = ["man", "completions"].map(|name| dir.join(name));
    [&man, &completions].into_iter().try_for_each(fs::create_dir_all)?;
    clap_mangen::generate_to(Cli::command(), man)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "dbweir", &completions)?;
    }
    Ok(())
}
