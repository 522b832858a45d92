//! A real database behind the real `dbweir` binary, and clients to load it.
//!
//! A [`Lab`] has two hosts, each a network namespace, joined by a veth pair. The database and the
//! daemon share the server's host and one CPU; the clients have the other host and another CPU.
//! Nothing of a lab outlives the process that made it.

pub mod abuse;
pub mod bpf;
mod calibration;
pub mod certificates;
pub mod client;
pub mod crowd;
pub mod disk;
pub mod drivers;
pub mod flood;
pub mod footprint;
pub mod gate;
pub mod hosts;
pub mod libssl;
pub mod metrics;
pub mod network;
pub mod peers;
pub mod pgbench;
pub mod place;
pub mod postgres;
pub mod process;
mod scope;
pub mod services;
pub mod stats;
pub mod terminal;
pub mod wait;
pub mod weights;
pub mod wire;

use std::{
    ffi::OsStr,
    fs,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::unistd::geteuid;

use client::{Clients, Session};
use gate::{Gate, GateOptions};
use network::{Family, Network};
use place::{Cpus, Place};
use postgres::{Listen, Postgres};
use process::Process;
use scope::Scope;
use services::{Kind, Service};
use wire::{
    Destination,
    postgres::Target,
    scram::Password,
    tls::{Tls, Version},
};

/// Labs use the same two CPUs, so they take turns.
static TURN: Mutex<()> = Mutex::new(());

pub struct Lab {
    pub clients: Clients,
    pub database: Postgres,
    /// If there are any, these are gated in place of `database`, and clients aim at the first.
    pub services: Vec<Service>,
    pub network: Network,
    /// Where the daemon runs: beside the database, but in another cgroup.
    pub server: Place,
    /// Where client programs run.
    pub client: Place,
    /// What [`Lab::connect`], [`Lab::tool`] and [`Lab::target`] aim at.
    pub address: SocketAddr,
    password: Password,
    rows_per_second: f64,
    // Fields drop in order: the scope is cleared last, and only then is the turn passed on.
    scope: Scope,
    _turn: MutexGuard<'static, ()>,
}

impl Lab {
    /// Starts a database that listens on IPv4 and IPv6, with no gate.
    pub fn start() -> Result<Self> {
        Self::listening(Listen::Both)
    }

    pub fn listening(listen: Listen) -> Result<Self> {
        Self::new(listen, None)
    }

    /// The database offers this version of TLS and asks for SCRAM, and all clients require TLS.
    pub fn encrypted(version: Version) -> Result<Self> {
        Self::new(Listen::Both, Some(version))
    }

    /// Starts other servers. With `tls`, MariaDB requires that version of its clients.
    pub fn serving(kinds: &[Kind], tls: Option<Version>) -> Result<Self> {
        let mut lab = Self::new(Listen::Both, tls)?;
        for &kind in kinds {
            lab.services.push(Service::start(&lab, kind)?);
        }
        Ok(lab)
    }

    fn new(listen: Listen, tls: Option<Version>) -> Result<Self> {
        ensure!(
            geteuid().is_root(),
            "a lab makes cgroups and network namespaces, which takes root: use `cargo xtask`"
        );
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let cpus = Cpus::pick()?;
        let scope = Scope::new()?;
        let network = Network::new()?;
        let server = Place::new(&network.server, scope.cgroup("daemon")?, cpus.server);
        let client = Place::new(&network.client, scope.cgroup("clients")?, cpus.client);
        let home = server.in_cgroup(scope.cgroup("database")?);
        let family = match listen {
            Listen::V6 => Family::V6,
            _ => Family::V4,
        };
        let addresses = [Family::V4, Family::V6].map(|family| network.server.address(family));
        let mut lab = Self {
            clients: Clients::at(&client)?,
            database: Postgres::start(home, scope.dir(), listen, tls, addresses)?,
            address: (network.server.address(family), postgres::PORT).into(),
            services: Vec::new(),
            network,
            server,
            client,
            password: Password::new(postgres::PASSWORD),
            rows_per_second: 0.0,
            scope,
            _turn: turn,
        };
        lab.rows_per_second = calibration::rows_per_second(&lab)?;
        Ok(lab)
    }

    /// Starts the daemon with default settings, and waits until its gate is attached.
    pub fn gate(&self) -> Result<Gate> {
        self.gate_with(&GateOptions::default())
    }

    /// `settings` are lines of TOML for the end of its `[[gate]]` table.
    pub fn gate_with_settings(&self, settings: &str) -> Result<Gate> {
        self.gate_with(&GateOptions { settings: settings.into(), ..GateOptions::default() })
    }

    pub fn gate_with(&self, options: &GateOptions) -> Result<Gate> {
        Gate::start(self, options)
    }

    /// Makes clients reach the database over `family` from now on.
    pub fn use_family(&mut self, family: Family) {
        self.address.set_ip(self.network.server.address(family));
    }

    /// The address that clients connect from.
    pub fn client_address(&self) -> IpAddr {
        self.network.client.address(Family::of(self.address.ip()))
    }

    pub fn target(&self) -> Target {
        Target {
            address: self.address,
            unix_socket: None,
            user: postgres::SUPERUSER.into(),
            database: postgres::DATABASE.into(),
            password: Some(self.password.clone()),
            tls: self.database.tls().map(Tls::negotiated),
        }
    }

    /// The database itself, over its Unix socket.
    pub fn local_target(&self) -> Target {
        let socket = self.database.socket_dir().join(format!(".s.PGSQL.{}", postgres::PORT));
        Target { unix_socket: Some(socket), tls: None, ..self.target() }
    }

    pub fn destination(&self) -> Destination {
        self.services.first().map_or_else(|| self.target().into(), |it| it.destination.clone())
    }

    /// Asks one query, on a connection of its own.
    pub fn ask(&self, query: &str) -> Result<Vec<String>> {
        self.clients.ask(&self.destination(), query)
    }

    pub fn connect(&self) -> Result<Session> {
        Session::open(&self.clients, self.target())
    }

    /// One of PostgreSQL's client programs, set to reach the database from the clients' host.
    pub fn tool(&self, name: &str) -> Command {
        self.client_program(self.database.program(name))
    }

    /// Any program on the clients' host, with libpq's variables set to reach the database.
    pub fn client_program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.client.command(program);
        command
            .current_dir(self.dir())
            .env("PGHOST", self.address.ip().to_string())
            .env("PGPORT", self.address.port().to_string())
            .env("PGUSER", postgres::SUPERUSER)
            .env("PGDATABASE", postgres::DATABASE);
        if self.database.tls().is_some() {
            command.env("PGSSLMODE", "require").env("PGPASSWORD", postgres::PASSWORD);
        }
        command
    }

    /// Starts a `pg_receivewal`, and waits until it streams.
    pub fn receive_wal(&self) -> Result<Process> {
        let archive = tempfile::tempdir_in(self.dir())?.keep();
        let mut command = self.tool("pg_receivewal");
        command.args(["--verbose", "--no-loop", "--no-sync", "--status-interval=1"]);
        command.arg("--directory").arg(archive);
        let mut receiver = Process::start(&mut command, self.dir())?;
        receiver.wait_for_log("starting log streaming")?;
        Ok(receiver)
    }

    /// A query that keeps the database's CPU busy for about `cost`.
    pub fn cpu_query(&self, cost: Duration) -> String {
        match self.services.first() {
            Some(service) => service.cpu_query(cost),
            None => calibration::count_rows((cost.as_secs_f64() * self.rows_per_second) as u64),
        }
    }

    /// Restarts the servers that are gated, each in the same cgroup.
    pub fn restart(&mut self) -> Result<()> {
        if self.services.is_empty() {
            return self.database.restart();
        }
        self.services.iter_mut().try_for_each(Service::restart)
    }

    /// Restarts the database as a service manager does: its old cgroup is removed.
    pub fn restart_in_new_cgroup(&mut self) -> Result<()> {
        self.database.restart_in(self.scope.cgroup("database")?)
    }

    /// A directory that goes away with the lab.
    pub fn dir(&self) -> &Path {
        self.scope.dir()
    }

    pub fn write_file(&self, name: &str, contents: &str) -> Result<PathBuf> {
        let path = self.dir().join(name);
        fs::write(&path, contents)?;
        Ok(path)
    }

    /// Writes the file that the daemon reads at its start, and at each reload.
    pub fn configure(&self, config: &str) -> Result<PathBuf> {
        self.write_file("dbweir.toml", config)
    }
}
