//! What both sides know about one waiter or holder. An idle connection has no record.

use crate::{
    slots::{HOLDER, Lane, WAITER},
    time::Nanos,
    word::Word,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum State {
    /// Unused, or claimed and not yet filled in.
    Free,
    /// Its segment is parked.
    Waiting,
    /// It holds a slot, and its replay has not been seen yet.
    Granted,
    Holding,
    /// Its lease ran out. It runs on, uncounted.
    Lapsed,
    /// Its SYN is to be steered to the refuser.
    Shed,
    /// Its SYN has been steered to the refuser.
    Steered,
}

impl State {
    /// What a record in this state adds to its lane's count.
    pub(crate) fn weight(self) -> u64 {
        match self {
            Self::Waiting => WAITER,
            Self::Granted | Self::Holding => HOLDER,
            _ => 0,
        }
    }
}

/// Names one use of a record: its place in the table, and its generation there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RecordId(pub u64);

impl RecordId {
    /// Generations start at one, so this names nothing.
    pub const NONE: Self = Self(0);
    /// Marks a tuple of the daemon's own, which never waits.
    pub const BYPASS: Self = Self(1);

    pub(crate) fn new(index: usize, generation: u64) -> Self {
        Self(generation << 16 | index as u64)
    }

    pub(crate) fn index(self) -> usize {
        usize::from(self.0 as u16)
    }
}

/// A record's generation, lane and state, which change together by compare-and-swap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub(crate) u64);

impl Tag {
    pub(crate) fn new(generation: u64, lane: Lane) -> Self {
        Self(generation << 16 | (lane as u64) << 8)
    }

    /// Freeing a record ends its generation.
    pub(crate) fn with(self, state: State) -> Self {
        Self((self.0 & !0xff | state as u64) + (u64::from(state == State::Free) << 16))
    }

    pub(crate) fn generation(self) -> u64 {
        self.0 >> 16
    }

    pub fn lane(self) -> Lane {
        Lane::from_bits(self.0 >> 8)
    }

    pub fn state(self) -> State {
        match self.0 as u8 {
            1 => State::Waiting,
            2 => State::Granted,
            3 => State::Holding,
            4 => State::Lapsed,
            5 => State::Shed,
            6 => State::Steered,
            _ => State::Free,
        }
    }
}

/// Whose move it is on a holder's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaits {
    /// The server has nothing to do until the client speaks.
    Client,
    /// The server may be working, in this backend if it is known.
    Server { pid: Option<u32> },
}

#[derive(Default)]
#[repr(C, align(64))]
pub struct Record {
    pub(crate) tag: Word,
    since: Word,
    active: Word,
    awaits: Word,
    /// A new connection's initial sequence number, which tells its SYN from the tuple's next one.
    pub syn_seq: Word,
    /// When the daemon last asked whether its backend sleeps.
    pub checked: Word,
    waited: Word,
    /// Of one that is shed: not zero if that is to keep the server's last connections for others.
    pub for_headroom: Word,
}

const CLIENT: u64 = 1 << 32;

/// A client that hangs up after waiting this long has given up. One that does so sooner was only
/// probing the port, or closes its half after each request.
pub(crate) const MIN_PATIENCE: Nanos = Nanos::millis(100);

impl Record {
    /// When it began to wait, to hold, or to be shed.
    pub fn since(&self) -> Nanos {
        Nanos(self.since.get())
    }

    /// When its connection last carried data.
    pub fn active(&self) -> Nanos {
        Nanos(self.active.get())
    }

    pub fn awaits(&self) -> Awaits {
        if self.awaits.get() & CLIENT == 0 {
            Awaits::Server { pid: self.backend() }
        } else {
            Awaits::Client
        }
    }

    /// The PID of its backend, if that is known.
    pub fn backend(&self) -> Option<u32> {
        Some(self.awaits.get() as u32).filter(|&pid| pid != 0)
    }

    pub fn touch(&self, awaits: Awaits, now: Nanos) {
        self.active.set(now.0);
        self.awaits.set(match awaits {
            Awaits::Client => self.awaits.get() | CLIENT,
            Awaits::Server { pid } => pid.unwrap_or(0).into(),
        });
    }

    /// Whether it was granted only after a wait that a client may not sit out.
    pub fn was_kept_waiting(&self) -> bool {
        self.waited() >= MIN_PATIENCE
    }

    /// How long it was parked.
    pub fn waited(&self) -> Nanos {
        Nanos(self.waited.get())
    }

    pub(crate) fn end_wait(&self, now: Nanos) {
        self.waited.set(now.since(self.since()).0);
        self.restart(now);
    }

    pub(crate) fn clear(&self) {
        self.awaits.set(0);
        self.waited.set(0);
        self.for_headroom.set(0);
    }

    pub(crate) fn restart(&self, now: Nanos) {
        self.since.set(now.0);
        self.active.set(now.0);
    }
}
