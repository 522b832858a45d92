//! What may stand between an outage and the database.

use std::{any::Any, fmt, time::Duration};

use anyhow::Result;
use lab::{
    Lab,
    gate::GateOptions,
    peers::{FIRST_ROLE, Peer, SECOND_ROLE, Tuning},
    postgres,
};

use crate::bad_query;

pub const PEERS: [&str; 3] = ["HAProxy", "PgBouncer", "PostgreSQL"];

/// How long a proxy lets a client queue. It leaves most of a deadline for the answer.
const QUEUE: Option<Duration> = millis(100);
/// A pooler that only pools.
const POOLER: Tuning = Tuning::new(32, None);

#[derive(Clone, Copy)]
pub enum Defence {
    Nothing,
    /// With its settings.
    Gate(&'static str),
    Proxy(Peer, Tuning),
    /// Each role's `CONNECTION LIMIT`, `statement_timeout` and `idle_in_transaction_session_timeout`.
    Limits {
        connections: u32,
        timeout: Option<Duration>,
    },
}

/// It stands until this is dropped.
pub struct Standing {
    /// The one that clients connect to.
    pub port: u16,
    _parts: Box<dyn Any>,
}

const fn millis(millis: u64) -> Option<Duration> {
    Some(Duration::from_millis(millis))
}

impl Defence {
    pub fn all() -> impl Iterator<Item = Self> {
        let haproxy = [2, 4, 8].map(|it| Self::Proxy(Peer::Haproxy, Tuning::new(it, QUEUE)));
        let pgbouncer = [(2, None), (4, millis(400)), (8, millis(100)), (32, millis(100))].map(
            |(connections, timeout)| {
                Self::Proxy(Peer::Pgbouncer, Tuning { connections, queue: QUEUE, timeout })
            },
        );
        let limits = [(2, None), (4, millis(400)), (16, millis(100)), (40, millis(100))]
            .map(|(connections, timeout)| Self::Limits { connections, timeout });
        let own = [Self::Nothing, Self::Gate(""), Self::Gate(bad_query::SETTING)];
        own.into_iter().chain(haproxy).chain(pgbouncer).chain(limits)
    }

    /// One of [`PEERS`].
    pub fn peer(self) -> Option<&'static str> {
        match self {
            Self::Nothing | Self::Gate(_) => None,
            Self::Proxy(Peer::Haproxy, _) => Some(PEERS[0]),
            Self::Proxy(Peer::Pgbouncer, _) => Some(PEERS[1]),
            Self::Limits { .. } => Some(PEERS[2]),
        }
    }

    /// With `has_pooler`, clients go through a PgBouncer whatever the defence.
    pub fn raise(self, lab: &Lab, has_pooler: bool) -> Result<Standing> {
        let (connections, timeout) = match self {
            Self::Limits { connections, timeout } => (i64::from(connections), timeout),
            // The server does not notice that PgBouncer has given up on a statement.
            Self::Proxy(_, tuning) => (-1, tuning.timeout),
            _ => (-1, None),
        };
        let timeout = timeout.unwrap_or_default().as_millis();
        for role in [FIRST_ROLE, SECOND_ROLE] {
            lab.ask(&format!(
                "ALTER ROLE {role} CONNECTION LIMIT {connections};
                 ALTER ROLE {role} SET statement_timeout = {timeout};
                 ALTER ROLE {role} SET idle_in_transaction_session_timeout = {timeout}"
            ))?;
        }
        let needs_pooler = has_pooler && !matches!(self, Self::Proxy(Peer::Pgbouncer, _));
        let pooler = needs_pooler.then(|| Peer::Pgbouncer.start(lab, POOLER, None)).transpose()?;
        let (mut proxy, mut gate) = (None, None);
        match self {
            Self::Proxy(peer, tuning) => proxy = Some(peer.start(lab, tuning, pooler.as_ref())?),
            Self::Gate(settings) => {
                let options =
                    GateOptions { settings: settings.into(), quiet: true, ..Default::default() };
                gate = Some(lab.gate_with(&options)?);
            }
            Self::Nothing | Self::Limits { .. } => {}
        }
        let port = proxy.as_ref().or(pooler.as_ref()).map_or(postgres::PORT, |it| it.port);
        Ok(Standing { port, _parts: Box::new((proxy, pooler, gate)) })
    }
}

impl fmt::Display for Defence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (what, connections, timeout) = match *self {
            Self::Nothing => return f.write_str("no gate"),
            Self::Gate("") => return f.write_str("dbweir, by default"),
            Self::Gate(_) => return f.write_str("dbweir, refusing statements"),
            Self::Proxy(Peer::Haproxy, it) => ("maxconn", it.connections, None),
            Self::Proxy(Peer::Pgbouncer, it) => ("pool", it.connections, it.timeout),
            Self::Limits { connections, timeout } => ("role limit", connections, timeout),
        };
        write!(f, "{}, {what} {connections}", self.peer().unwrap_or_default())?;
        timeout.map_or(Ok(()), |timeout| write!(f, ", {timeout:?}"))
    }
}
