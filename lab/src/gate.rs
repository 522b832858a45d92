//! The real daemon, driven only through its command line and its metrics.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Command, Output},
};

use anyhow::{Context, Result, ensure};
pub use programs::binary;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Lab,
    metrics::Metrics,
    network::Host,
    place::Place,
    postgres::PORT,
    process::{Process, Run},
    wait,
};

/// On the server's host.
pub const METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 18289);

/// A `[[gate]]`, whose `settings` begin on its fourth line.
pub fn gate_table(name: &str, port: u16, settings: &str) -> String {
    format!("[[gate]]\nname = \"{name}\"\nport = {port}\n{settings}\n")
}

#[derive(Clone, Default)]
pub struct GateOptions {
    /// `None` leaves the limit to the gate.
    pub limit: Option<u32>,
    /// More TOML for the end of each `[[gate]]` table.
    pub settings: String,
    /// More arguments for `dbweir run`.
    pub arguments: Vec<String>,
    /// A program and its arguments, such as `setpriv`, that the daemon's command line is given to.
    pub wrapper: Vec<String>,
    /// Unless this is set, the daemon's log is printed when the gate is dropped.
    pub quiet: bool,
}

impl GateOptions {
    /// `None` where the command line says it all.
    fn config(&self, ports: &[u16]) -> Option<String> {
        let limit = self.limit.map(|limit| format!("limit = {limit}\n")).unwrap_or_default();
        let settings = limit + &self.settings;
        let tables = ports.iter().enumerate().map(|(index, &port)| {
            let name = if index == 0 { "main".into() } else { format!("port-{port}") };
            gate_table(&name, port, &settings)
        });
        (!settings.is_empty() || ports.len() > 1).then(|| tables.collect())
    }
}

/// One gate in `dbweir status --json`.
#[derive(Debug, Deserialize)]
pub struct Status {
    pub name: String,
    pub port: u16,
    pub protocol: String,
    pub attached: bool,
    pub mode: String,
    pub summary: String,
    pub limit: u32,
    pub holders: usize,
    pub waiters: usize,
    pub waiting_connections: usize,
    pub waiting_requests: usize,
    pub overloaded: bool,
    pub parking_requests: bool,
    pub yielding: usize,
    pub cannot_yield: Option<String>,
    pub breaker: Option<String>,
    pub offered: usize,
    pub shed: usize,
    pub shed_by_reset: usize,
    pub cancels_forwarded: usize,
    pub unreadable_requests: usize,
    pub unreadable_share: f64,
    pub unreadable_reason: Option<String>,
    pub requests: usize,
    pub parked_connections: usize,
    pub parked_requests: usize,
    pub fail_open: usize,
    pub fail_open_by_reason: BTreeMap<String, usize>,
    pub would_wait: usize,
    pub at_risk: usize,
    pub cpus: f64,
    pub cpu_usage: f64,
    pub stretch: f64,
    pub hold: Hold,
    pub statements: Statements,
    pub connections: ServerConnections,
    pub classes: Vec<Class>,
    pub elastic_share: Option<f64>,
}

impl Status {
    /// Reads what `dbweir status --json` prints.
    pub fn all_in(json: &str) -> Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Snapshot {
            gates: Vec<Status>,
        }
        Ok(serde_json::from_str::<Snapshot>(json).with_context(|| json.to_owned())?.gates)
    }

    pub fn class(&self, name: &str) -> Result<&Class> {
        let class = self.classes.iter().find(|class| class.name == name);
        class.with_context(|| format!("no class {name} among {:?}", self.classes))
    }
}

#[derive(Debug, Deserialize)]
pub struct Class {
    pub name: String,
    pub priority: u8,
    pub wait: String,
    pub elastic: bool,
    pub offered: usize,
    pub shed: usize,
    pub statements_refused: usize,
    pub parked: usize,
    pub would_wait: usize,
    pub at_risk: usize,
}

#[derive(Debug, Deserialize)]
pub struct Statements {
    pub shedding: bool,
    pub probing: bool,
    pub refused: usize,
    pub throttled: usize,
    pub cancelled: usize,
    pub unreadable: Option<String>,
    pub unrefusable: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct ServerConnections {
    pub limit: Option<usize>,
    pub in_use: Option<usize>,
    pub refused: usize,
}

#[derive(Debug, Deserialize)]
pub struct Hold {
    pub p95_seconds: f64,
    pub longest_seconds: f64,
}

/// Where the daemon learns of its gates.
enum Source {
    File(PathBuf),
    Port(u16),
}

pub struct Gate {
    pub daemon: Process,
    control_socket: PathBuf,
    host: Host,
    /// Where `dbweir status` runs: off the database's CPU, so that asking changes little.
    observer: Place,
    pub quiet: bool,
}

impl Gate {
    pub(crate) fn start(lab: &Lab, options: &GateOptions) -> Result<Self> {
        let mut ports = Vec::from_iter(lab.services.iter().map(|service| service.kind.port()));
        if ports.is_empty() {
            ports.push(PORT);
        }
        let source = match options.config(&ports) {
            Some(config) => Source::File(lab.configure(&config)?),
            None => Source::Port(ports[0]),
        };
        let mut gate = Self::launch(lab, &lab.server, METRICS, source, options)?;
        gate.wait_for_status("the gate is attached", |output| output.status.success())?;
        Ok(gate)
    }

    /// Runs a whole config file, and waits only until the daemon answers.
    pub fn from_config(lab: &Lab, config: &str) -> Result<Self> {
        Self::answering(lab, &lab.server, METRICS, config)
    }

    /// Like [`Gate::from_config`], in the machine's own network namespace, to which the lab's
    /// hosts are containers. It has no [`Gate::metrics`]. Give it only a port that
    /// [`unused_port`](crate::services::plain::unused_port) chose, or it may find a server that is
    /// not the lab's.
    pub fn outside(lab: &Lab, config: &str) -> Result<Self> {
        let any_port = SocketAddr::new(METRICS.ip(), 0);
        Self::answering(lab, &lab.server.on_host(&Host::this_machine()?), any_port, config)
    }

    fn answering(lab: &Lab, place: &Place, metrics: SocketAddr, config: &str) -> Result<Self> {
        let source = Source::File(lab.configure(config)?);
        let mut gate = Self::launch(lab, place, metrics, source, &GateOptions::default())?;
        gate.wait_for_status("the daemon answers", |output| !output.stdout.is_empty())?;
        Ok(gate)
    }

    fn launch(
        lab: &Lab,
        place: &Place,
        metrics: SocketAddr,
        source: Source,
        options: &GateOptions,
    ) -> Result<Self> {
        let control_socket = lab.dir().join("control.sock");
        // `env` runs whatever follows it, be that a wrapper or the daemon.
        let mut command = place.command("env");
        command.args(&options.wrapper).arg(binary()?);
        command.arg("run").args(&options.arguments);
        command.arg("--control-socket").arg(&control_socket);
        command.args(["--metrics-listen", &metrics.to_string()]);
        match source {
            Source::File(path) => command.arg("--config").arg(path),
            Source::Port(port) => command.args(["--port", &port.to_string()]),
        };
        Ok(Self {
            daemon: Process::start(&mut command, lab.dir())?,
            control_socket,
            host: lab.network.server.clone(),
            observer: lab.client.clone(),
            quiet: options.quiet,
        })
    }

    fn wait_for_status(&mut self, what: &str, holds: impl Fn(&Output) -> bool) -> Result<()> {
        wait::until(what, || {
            self.daemon.check_running()?;
            Ok(holds(&self.command("status")?.arg("--json").output()?))
        })
    }

    pub fn control_socket(&self) -> &Path {
        &self.control_socket
    }

    /// A subcommand that talks to this daemon.
    pub fn command(&self, subcommand: &str) -> Result<Command> {
        let mut command = self.observer.command(binary()?);
        command.args([subcommand, "--control-socket"]).arg(&self.control_socket);
        Ok(command)
    }

    /// Runs `dbweir set` with these words, which are split at spaces, and returns what it says.
    pub fn set(&self, words: &str) -> Result<String> {
        self.command("set")?.args(words.split(' ')).run()
    }

    /// What `dbweir why --json` prints.
    pub fn why(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.command("why")?.arg("--json").run()?)?)
    }

    /// Returns the newest episode, once it is one in which `resource` has run out.
    pub fn wait_for_episode(&self, resource: &str) -> Result<Value> {
        wait::until_some(&format!("an episode is about {resource}"), || {
            let episode = self.why()?["episodes"][0].clone();
            Ok((episode["resource"] == resource).then_some(episode))
        })
    }

    /// Of a daemon with one gate.
    pub fn status(&self) -> Result<Status> {
        let mut gates = self.statuses()?;
        ensure!(gates.len() == 1, "expected one gate: {gates:?}");
        Ok(gates.remove(0))
    }

    /// An error unless every gate is attached.
    pub fn statuses(&self) -> Result<Vec<Status>> {
        Status::all_in(&self.command("status")?.arg("--json").run()?)
    }

    /// Returns the first status of which `what` is true.
    pub fn wait_until(&self, what: &str, holds: impl Fn(&Status) -> bool) -> Result<Status> {
        wait::until_some(what, || Ok(Some(self.status()?).filter(&holds)))
            .with_context(|| format!("the status is now {:?}", self.status()))
    }

    pub fn wait_until_attached(&self) -> Result<()> {
        wait::until("every gate is attached", || Ok(self.statuses().is_ok()))
    }

    pub fn wait_until_idle(&self) -> Result<Status> {
        self.wait_until("nobody holds or waits", |status| status.holders + status.waiters == 0)
    }

    pub fn metrics(&self) -> Result<Metrics> {
        self.host.within(|| Metrics::scrape(METRICS))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // The test harness shows this only for a test that fails.
        if !self.quiet {
            eprint!("{}", self.daemon.log());
        }
    }
}
