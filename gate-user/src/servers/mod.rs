//! All that the daemon knows about each kind of server. Their wire protocols are in `gate-common`.

mod layout;
pub mod mysql;
pub mod postgres;
pub mod redis;

use anyhow::Result;
use gate_common::{task::Serves, wire::Protocol};

pub use self::layout::{Glance, Layout};
use crate::{
    admission::{Sleep, episodes::pileup::Pileup, headroom::Survey},
    kernel::{discover::Server, task},
};

/// What one of a server's tasks is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The server's own, such as WAL, checkpoints, vacuum and replication. It never yields.
    Own,
    /// It runs one client's statements.
    Backend,
    /// It runs a part of that backend's statement. The PID is as the server numbers it.
    Worker { leader: u32 },
}

/// A role is kept in its task's place in the table, where zero means that it is not known.
impl From<Role> for u64 {
    fn from(role: Role) -> Self {
        match role {
            Role::Own => 1,
            Role::Backend => 2,
            Role::Worker { leader } => u64::from(leader) << 32 | 3,
        }
    }
}

impl Role {
    pub fn from_word(word: u64) -> Option<Self> {
        match word as u32 {
            0 => None,
            1 => Some(Self::Own),
            2 => Some(Self::Backend),
            _ => Some(Self::Worker { leader: (word >> 32) as u32 }),
        }
    }
}

/// A task of the server whose first process is `server`.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub pid: u32,
    pub server: u32,
    pub serves: Serves,
}

/// Reads a running server's own account of its connections.
pub trait Gauge {
    /// None if it cannot be read. It lists no connections.
    fn read(&mut self) -> Option<Survey>;

    /// Among the sessions of the last reading. It looks at each of them.
    fn pileup(&self) -> Option<Pileup> {
        None
    }
}

type OpenGauge = fn(&Server) -> Result<Box<dyn Gauge>>;

pub struct Kind {
    /// The names of its processes.
    names: &'static [&'static str],
    /// It serves its clients on one thread, however many it has.
    pub single_threaded: bool,
    /// Its cancels are signals, which must be traced before any request is parked.
    pub cancels_by_signal: bool,
    /// Tells a task's role, or None if that cannot be told yet. Without it, nothing yields.
    pub role: Option<fn(Member) -> Option<Role>>,
    /// Why the server with this PID has no task for each connection, if it has none.
    pub shares_tasks: fn(u32) -> Option<&'static str>,
    /// Without it, the server's limit on connections is not guarded.
    pub gauge: Option<OpenGauge>,
    /// Why a backend that is asleep is so.
    why_asleep: fn(u32) -> Sleep,
}

const PLAIN: Kind = Kind {
    names: &[],
    single_threaded: false,
    cancels_by_signal: false,
    role: None,
    shares_tasks: |_| None,
    gauge: None,
    why_asleep: |_| Sleep::Lock,
};

const HTTP: Kind = Kind {
    names: &["nginx", "apache2", "httpd", "lighttpd", "caddy", "gunicorn", "uvicorn"],
    ..PLAIN
};

impl Kind {
    pub fn of(protocol: Protocol) -> &'static Self {
        match protocol {
            Protocol::Postgres => &postgres::KIND,
            Protocol::Mysql => &mysql::KIND,
            Protocol::Redis => &redis::KIND,
            Protocol::Http => &HTTP,
            Protocol::Tcp => &PLAIN,
        }
    }

    /// None if the backend is on a CPU or a disk, or waits for one.
    pub fn sleep(&self, pid: u32) -> Option<Sleep> {
        task::is_asleep(pid).then(|| (self.why_asleep)(pid))
    }
}

/// The protocol that the config and `status` call so.
pub fn protocol_named(name: &str) -> Option<Protocol> {
    Protocol::ALL.iter().copied().find(|protocol| protocol.facts().name == name)
}

/// The protocol that a process of this name is known to speak.
pub fn detect(process_name: &str) -> Option<Protocol> {
    Protocol::ALL.iter().copied().find(|&protocol| Kind::of(protocol).names.contains(&process_name))
}
