//! The proxies that operators compare dbweir with, set up to do as well as they can.
//!
//! A peer shares the database's host and CPU, and reaches it over a Unix socket. It has a
//! scheduling group of its own, as a service does, and no priority: that makes PgBouncer slower,
//! and HAProxy no faster.

use std::{fmt, time::Duration};

use anyhow::{Result, ensure};

use crate::{Lab, postgres, process::Process, wait};

const PORT: u16 = 6432;

/// More than any load has open or waiting to be accepted.
const CLIENTS: u32 = 4000;

/// PgBouncer lets this role in too, if the database has it.
pub const SECOND_ROLE: &str = "reports";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peer {
    /// In TCP mode.
    Haproxy,
    /// In transaction mode.
    Pgbouncer,
}

/// What an operator has to choose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// To the database: HAProxy's `maxconn`, or PgBouncer's `default_pool_size`.
    pub connections: u32,
    /// How long a client may wait for one: `timeout queue`, or `query_wait_timeout`.
    pub queue: Option<Duration>,
}

impl Peer {
    /// Whether a client's error is this peer's way to turn it away.
    pub fn refuses_with(self, error: &str) -> bool {
        match self {
            Self::Haproxy => error.contains("end of file") || error.contains("reset by peer"),
            Self::Pgbouncer => error.contains("query_wait_timeout"),
        }
    }

    fn start(self, lab: &Lab, Tuning { connections, queue }: Tuning) -> Result<Process> {
        let (sockets, queue) = (lab.database.socket_dir(), queue.unwrap_or(wait::HANG));
        let (sockets, port, user) = (sockets.display(), postgres::PORT, postgres::SUPERUSER);
        let (program, arguments, config): (_, &[&str], _) = match self {
            Self::Haproxy => (
                "/usr/sbin/haproxy",
                &["-db", "-f"],
                format!(
                    "global
                       maxconn {CLIENTS}
                       nbthread 1
                     listen database
                       mode tcp
                       bind :{PORT}
                       timeout connect 5s
                       timeout client 1m
                       timeout server 1m
                       timeout queue {}ms
                       server local {sockets}/.s.PGSQL.{port} maxconn {connections}\n",
                    queue.as_millis()
                ),
            ),
            Self::Pgbouncer => (
                "/usr/sbin/pgbouncer",
                &[],
                format!(
                    "[databases]
                     {} = host={sockets} port={port}
                     [pgbouncer]
                     listen_addr = 0.0.0.0
                     listen_port = {PORT}
                     listen_backlog = {CLIENTS}
                     max_client_conn = {CLIENTS}
                     unix_socket_dir =
                     auth_type = trust
                     auth_file = {}
                     pool_mode = transaction
                     default_pool_size = {connections}
                     query_wait_timeout = {}
                     log_connections = 0
                     log_disconnections = 0
                     log_pooler_errors = 0\n",
                    postgres::DATABASE,
                    lab.write_file(
                        "users.txt",
                        &format!("\"{user}\" \"\"\n\"{SECOND_ROLE}\" \"\"\n")
                    )?
                    .display(),
                    queue.as_secs_f64()
                ),
            ),
        };
        let mut command = lab.server.unprivileged(program)?;
        command.args(arguments).arg(lab.write_file("peer.conf", &config)?);
        Process::start(&mut command, lab.dir())
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Haproxy => "HAProxy",
            Self::Pgbouncer => "PgBouncer",
        })
    }
}

impl Lab {
    /// Has all clients reach the database through `peer` while `run` lasts.
    pub fn behind<T>(
        &mut self,
        peer: Peer,
        tuning: Tuning,
        run: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        ensure!(self.database.tls().is_none(), "the peers are set up for plaintext");
        let mut process = peer.start(self, tuning)?;
        self.address.set_port(PORT);
        let answering = wait::until(&format!("{peer} passes a query on"), || {
            process.check_running()?;
            Ok(self.ask("SELECT 1").is_ok())
        });
        let result = answering.and_then(|()| run(self));
        self.address.set_port(postgres::PORT);
        process.check_running()?;
        result
    }
}
