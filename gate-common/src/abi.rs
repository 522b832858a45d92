//! What the daemon tells the programs when it loads them, and what they send back.

use crate::{origin::Origin, record::RecordId};

/// Constants of one gate's programs.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Settings {
    /// A cgroup can span network namespaces, and the port is gated in this one only.
    pub netns_cookie: u64,
    pub port: u32,
    /// Not zero on a kernel where a SYN that ends a TIME_WAIT must not be dropped.
    pub spares_time_wait: u32,
    pub offsets: Offsets,
}

/// Where fields lie in the running kernel's structures, in bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Offsets {
    pub task_pid: u32,
    pub task_cpu_time: u32,
    pub sock_net: u32,
    pub sock_backlog: u32,
    pub sock_most_backlog: u32,
    pub net_cookie: u32,
}

/// The largest packet that is parked. Receive offload makes none larger unless it is told to.
pub const LARGEST_PACKET: usize = 65_535;

/// What is known of a connection that has no socket yet.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Handshake {
    pub id: RecordId,
    pub origin: Origin,
}

/// The head of an event in the ring, followed by the parked packet. Shorter events are told apart
/// by their size: a [`Cancel`], a [`StreamEnd`], an [`Origin`] that names a replica, and a word
/// that only wakes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Parked {
    pub id: RecordId,
    pub origin: Origin,
    pub size: u16,
    /// A [`Why`].
    pub why: u16,
    /// The interface that it came in on, which is the scope of a link-local address.
    pub interface: u32,
}

/// Why a packet is handed to the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Why {
    NoSlot,
    /// It must not overtake a parked request that it may cancel, or a kill that is on its way.
    MustFollow,
    /// It is a SYN that cannot wait, in an overload.
    Refuse,
    /// It may be the retry of a login that was refused under TLS.
    PlaintextLogin,
}

impl Parked {
    pub fn why(&self) -> Why {
        [Why::NoSlot, Why::MustFollow, Why::Refuse, Why::PlaintextLogin]
            [usize::from(self.why).min(3)]
    }
}

/// A replica's connection is closing.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct StreamEnd {
    pub origin: Origin,
    /// Gives it a size of its own.
    pub padding: u64,
}

/// A backend was told to cancel its statement while that was parked.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed)]
pub struct Cancel {
    pub id: RecordId,
    pub pid: u32,
}

/// The most gates of one daemon.
pub const MAX_GATES: u32 = 64;

/// The most networks, and the most cgroups, in all classes of one gate.
pub const MAX_MATCHES: u32 = 4096;

/// Places in the map of the refuser's listeners.
pub const REFUSER_V4: u32 = 0;
pub const REFUSER_V6: u32 = 1;
