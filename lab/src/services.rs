//! Servers other than PostgreSQL. They share its host and its CPU, each in a cgroup of its own.

pub mod mariadb;
pub mod plain;

use std::{
    env, fs,
    net::SocketAddr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::Result;

use crate::{
    Lab,
    calibration::units_per_second,
    drivers::PYTHON,
    libssl,
    place::give_to_server,
    process::{Process, Run, Signal},
    wire::{Destination, mysql, tls::Tls},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Mariadb,
    Redis,
    /// A single-threaded server, under a name that web servers have.
    Http,
    /// The same server, under a name that the gate does not know.
    Tcp,
}

impl Kind {
    pub fn port(self) -> u16 {
        match self {
            Self::Mariadb => mariadb::PORT,
            Self::Redis => 6379,
            Self::Http => 8080,
            Self::Tcp => 7000,
        }
    }

    /// A query that uses CPU time in proportion to `turns`, and nothing else.
    fn spin(self, turns: u64) -> String {
        match self {
            Self::Mariadb => mariadb::spin(turns),
            Self::Redis => format!("EVAL 'for _ = 1, tonumber(ARGV[1]) do end return 1' 0 {turns}"),
            Self::Http => format!("/{turns}"),
            Self::Tcp => turns.to_string(),
        }
    }
}

pub struct Service {
    pub kind: Kind,
    pub destination: Destination,
    pub process: Process,
    command: Command,
    lab_dir: PathBuf,
    turns_per_second: f64,
}

impl Service {
    pub(crate) fn start(lab: &Lab, kind: Kind) -> Result<Self> {
        let mut command = prepare(lab, kind)?;
        let mut service = Self {
            kind,
            destination: destination(lab, kind),
            process: launch(kind, &mut command, lab.dir())?,
            command,
            lab_dir: lab.dir().into(),
            turns_per_second: 0.0,
        };
        let ask = |turns| lab.clients.ask(&service.destination, &kind.spin(turns)).map(drop);
        // A visit costs something even with no work in it.
        let mut turns = 100_000;
        while units_per_second(1, 2, || ask(turns))? > 100.0 {
            turns *= 2;
        }
        service.turns_per_second = units_per_second(turns, 6, || ask(turns))?;
        Ok(service)
    }

    /// A query that keeps the server's CPU busy for about `cost`.
    pub fn cpu_query(&self, cost: Duration) -> String {
        self.kind.spin((cost.as_secs_f64() * self.turns_per_second) as u64)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Restarts it with these arguments too, from now on.
    pub fn restart_with(&mut self, arguments: &[&str]) -> Result<()> {
        self.command.args(arguments);
        self.restart()
    }

    /// Kills it, since it would first work off a whole storm's backlog, and starts it again.
    pub(crate) fn restart(&mut self) -> Result<()> {
        self.process.end(Signal::SIGKILL)?;
        self.process = launch(self.kind, &mut self.command, &self.lab_dir)?;
        Ok(())
    }
}

fn busy_server_script(lab: &Lab) -> Result<PathBuf> {
    lab.write_file("busy_server.py", include_str!("services/busy_server.py"))
}

fn libraries(lab_dir: &Path) -> PathBuf {
    lab_dir.join("service-lib")
}

/// The program that an environment variable names in place of Debian's server, if any.
fn chosen(kind: Kind) -> Option<PathBuf> {
    match kind {
        Kind::Mariadb => env::var_os("DBWEIR_MYSQL").map(PathBuf::from),
        Kind::Redis => env::var_os("DBWEIR_REDIS").map(PathBuf::from),
        Kind::Http | Kind::Tcp => None,
    }
}

/// The program to run. One that was chosen may insist on the libssl beside it, so it is copied away.
fn server(lab: &Lab, kind: Kind, debians: &str) -> Result<PathBuf> {
    let original = chosen(kind).unwrap_or(debians.into());
    libssl::copy_for(&original, &libraries(lab.dir()))?;
    if chosen(kind).is_none() {
        return Ok(original);
    }
    let folder = lab.dir().join("chosen/bin");
    fs::create_dir_all(&folder)?;
    Command::new("cp").arg(&original).arg(&folder).run()?;
    Ok(folder.join(original.file_name().unwrap_or_default()))
}

fn prepare(lab: &Lab, kind: Kind) -> Result<Command> {
    let place = lab.server.in_cgroup(lab.scope.cgroup("service")?);
    let (libraries, port) = (libraries(lab.dir()), kind.port().to_string());
    let busy_server = |python: &Path| -> Result<Command> {
        let script = busy_server_script(lab)?;
        let mut command = place.unprivileged(python)?;
        command.arg(script).arg(&port);
        Ok(command)
    };
    let mut command = match kind {
        Kind::Mariadb => mariadb::prepare(lab, &place)?,
        Kind::Redis => {
            let mut command = place.unprivileged(server(lab, kind, "/usr/bin/redis-server")?)?;
            command.args(["--port", &port, "--protected-mode", "no", "--save", "", "--dir"]);
            let dir = lab.dir().join("redis");
            fs::create_dir_all(&dir)?;
            give_to_server(&dir)?;
            command.arg(dir);
            command
        }
        Kind::Http => {
            let alias = lab.dir().join("httpd");
            symlink(PYTHON, &alias)?;
            busy_server(&alias)?
        }
        Kind::Tcp => busy_server(Path::new(PYTHON))?,
    };
    let its_own = chosen(kind).map(|program| program.with_file_name("../lib"));
    command.env("LD_LIBRARY_PATH", env::join_paths([libraries].into_iter().chain(its_own))?);
    Ok(command)
}

fn launch(kind: Kind, command: &mut Command, lab_dir: &Path) -> Result<Process> {
    let mut process = Process::start(command, lab_dir)?;
    process.wait_for_log(match kind {
        Kind::Mariadb => "d: ready for connections",
        Kind::Redis | Kind::Http | Kind::Tcp => "Ready to accept connections",
    })?;
    // Every wrapper has made way for the next by `exec`, so this is the server's own id.
    libssl::check_private(&process.id().to_string(), &libraries(lab_dir))?;
    Ok(process)
}

fn destination(lab: &Lab, kind: Kind) -> Destination {
    let address = SocketAddr::new(lab.address.ip(), kind.port());
    match kind {
        Kind::Mariadb => Destination::Mysql(mysql::Target {
            address,
            user: mariadb::USER.into(),
            database: mariadb::DATABASE.into(),
            password: mariadb::password().into(),
            tls: lab.database.tls().map(Tls::negotiated),
        }),
        Kind::Redis => Destination::Redis(address),
        Kind::Http => Destination::Http(address),
        Kind::Tcp => Destination::Tcp(address),
    }
}

impl Lab {
    /// Gives Redis so many keys, from `key:1` on.
    pub fn fill_redis(&self, keys: u32) -> Result<()> {
        let script = format!("for n = 1, {keys} do redis.call(\"SET\", \"key:\" .. n, n) end");
        self.ask(&format!("EVAL '{script}' 0")).map(drop)
    }

    /// One of Redis's client programs, set to reach it from the clients' host.
    pub fn redis_tool(&self, name: &str) -> Command {
        let mut command = self.client_program(name);
        command.args(["-h", &self.address.ip().to_string(), "-p", &Kind::Redis.port().to_string()]);
        command
    }
}
