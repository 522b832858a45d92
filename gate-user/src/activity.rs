//! What the database's backends are doing, and for whom: the facts that `top` and `why` are made of.

use std::{fmt, net::IpAddr, sync::Arc, time::Duration};

use gate_common::shape::ShapeId;
use ipnet::IpNet;

/// Whoever asks. Clients choose these names, so they may hold any character.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Client {
    pub user: String,
    pub database: String,
    pub application: String,
    /// None on a Unix socket, and where the server shows host names.
    pub address: Option<IpAddr>,
}

/// A statement without its values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub id: ShapeId,
    pub text: Arc<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// On a CPU, or ready for one.
    Running,
    /// The same, with a lowered weight.
    Yielding,
    /// Asleep for the disk.
    Reading,
    /// Asleep for a lock, a timer or its client.
    Waiting,
    /// One of Redis's commands, which has come and gone since the last tick.
    Done,
}

/// One statement that was in progress at a tick.
#[derive(Clone, Debug)]
pub struct Sample {
    pub pid: u32,
    pub client: Arc<Client>,
    pub shape: Shape,
    /// Counting its user, database, application, shape and tags.
    pub class: u8,
    pub state: State,
    /// The CPU time that it stands for: its own, its parallel workers', and a part of what
    /// statements used that were too short to be seen.
    pub cpu: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    Overload,
    Throttle(Target),
    /// The client had hung up.
    Abandoned,
}

/// Statements that the gate made fail since the last tick.
#[derive(Clone, Debug)]
pub struct Refusals {
    /// None where the count is not kept by client.
    pub client: Option<Arc<Client>>,
    /// None where the count is not kept by shape.
    pub shape: Option<Shape>,
    pub class: u8,
    pub cause: Cause,
    /// They had started, and were cancelled.
    pub cancelled: bool,
    pub count: u64,
}

/// One tick's findings.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub samples: Vec<Sample>,
    pub refusals: Vec<Refusals>,
    /// Whether statements are being refused for overload.
    pub shedding: bool,
    /// Whether the probe on statements is attached.
    pub probing: bool,
    /// The server does not tell what its clients call themselves.
    pub lacks_applications: bool,
    /// The time that requests waited for a single thread, which no run queue shows.
    pub queued: Duration,
    /// Why statements cannot be seen.
    pub unreadable: Option<String>,
    /// Why statements cannot be refused.
    pub unrefusable: Option<String>,
}

/// The most throttles that one gate can have.
pub const MAX_THROTTLES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    Shape(ShapeId),
    User(String),
    Application(String),
    Address(IpNet),
}

/// At most `limit` of the target's statements run at once. Zero blocks it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Throttle {
    pub target: Target,
    pub limit: u32,
}

impl Target {
    pub fn matches(&self, client: &Client, shape: ShapeId) -> bool {
        match self {
            Self::Shape(id) => *id == shape,
            Self::User(user) => *user == client.user,
            Self::Application(application) => *application == client.application,
            Self::Address(network) => client.address.is_some_and(|ip| network.contains(&ip)),
        }
    }
}

/// As in `user "reports"`, and safe for a terminal.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Shape(id) => write!(f, "shape {id}"),
            Self::User(user) => write!(f, "user {user:?}"),
            Self::Application(application) => write!(f, "application {application:?}"),
            Self::Address(_) => write!(f, "address {}", self.name()),
        }
    }
}
