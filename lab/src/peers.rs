//! The proxies that operators compare dbweir with, set up to do as well as they can.
//!
//! A peer shares the database's host and CPU, and reaches it over a Unix socket. It has a
//! scheduling group of its own, as a service does, and no priority: that makes PgBouncer slower,
//! and HAProxy no faster.

use std::{fmt, time::Duration};

use anyhow::{Result, ensure};

use crate::{Lab, postgres, process::Process, wait};

/// More than any load has open or waiting to be accepted.
const CLIENTS: u32 = 4000;

/// PgBouncer lets these roles in too, if the database has them.
pub const FIRST_ROLE: &str = "shop";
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
    /// To the database: HAProxy's `maxconn`, for the usual client's address and again for all
    /// others, or PgBouncer's `default_pool_size`, for each role.
    pub connections: u32,
    /// How long a client may wait for one: `timeout queue`, or `query_wait_timeout`.
    pub queue: Option<Duration>,
    /// PgBouncer's `query_timeout` and `idle_transaction_timeout`.
    pub timeout: Option<Duration>,
}

impl Tuning {
    pub const fn new(connections: u32, queue: Option<Duration>) -> Self {
        Self { connections, queue, timeout: None }
    }
}

/// A peer that runs, until this is dropped.
pub struct Proxy {
    process: Process,
    pub port: u16,
}

impl Peer {
    /// Whether a client's error is this peer's way to turn it away.
    pub fn refuses_with(self, error: &str) -> bool {
        match self {
            Self::Haproxy => error.contains("end of file") || error.contains("reset by peer"),
            Self::Pgbouncer => error.contains("query_wait_timeout"),
        }
    }

    /// Returns once it passes queries on. HAProxy may be given another `proxy` to pass them to.
    pub fn start(self, lab: &Lab, tuning: Tuning, proxy: Option<&Proxy>) -> Result<Proxy> {
        ensure!(lab.database.tls().is_none(), "the peers are set up for plaintext");
        let (mut process, mut target) = (self.launch(lab, tuning, proxy)?, lab.target());
        target.address.set_port(self.port());
        wait::until(&format!("{self} passes a query on"), || {
            process.check_running()?;
            Ok(lab.clients.ask(&target.clone().into(), "SELECT 1").is_ok())
        })?;
        Ok(Proxy { process, port: self.port() })
    }

    fn port(self) -> u16 {
        if self == Self::Haproxy { 6433 } else { 6432 }
    }

    fn launch(self, lab: &Lab, tuning: Tuning, proxy: Option<&Proxy>) -> Result<Process> {
        let Tuning { connections, queue, timeout } = tuning;
        let (sockets, queue) = (lab.database.socket_dir(), queue.unwrap_or(wait::HANG));
        let (sockets, port, listen) = (sockets.display(), postgres::PORT, self.port());
        let server = proxy.map_or(format!("{sockets}/.s.PGSQL.{port}"), |it| {
            format!("{}:{}", lab.address.ip(), it.port)
        });
        let roles = [postgres::SUPERUSER, FIRST_ROLE, SECOND_ROLE];
        let users = roles.map(|role| format!("\"{role}\" \"\"\n")).concat();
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
                       bind :{listen}
                       timeout connect 5s
                       timeout client 1m
                       timeout server 1m
                       timeout queue {}ms
                       use-server usual if {{ src {} }}
                       server usual {server} maxconn {connections} weight 0
                       server others {server} maxconn {connections}\n",
                    queue.as_millis(),
                    lab.client_address()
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
                     listen_port = {listen}
                     listen_backlog = {CLIENTS}
                     max_client_conn = {CLIENTS}
                     unix_socket_dir =
                     auth_type = trust
                     auth_file = {}
                     pool_mode = transaction
                     default_pool_size = {connections}
                     query_wait_timeout = {}
                     query_timeout = {timeout}
                     idle_transaction_timeout = {timeout}
                     log_connections = 0
                     log_disconnections = 0
                     log_pooler_errors = 0\n",
                    postgres::DATABASE,
                    lab.write_file("users.txt", &users)?.display(),
                    queue.as_secs_f64(),
                    timeout = timeout.unwrap_or_default().as_secs_f64(),
                ),
            ),
        };
        let mut command = lab.server.unprivileged(program)?;
        command.args(arguments).arg(lab.write_file(&format!("{self}.conf"), &config)?);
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
        let mut proxy = peer.start(self, tuning, None)?;
        self.address.set_port(proxy.port);
        let result = run(self);
        self.address.set_port(postgres::PORT);
        proxy.process.check_running()?;
        result
    }
}
