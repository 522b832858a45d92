//! The kernel side's part in guarding the server's own limit on connections. It reports each
//! connection's coming and going, and sends SYNs by the daemon once few connections are left.

use crate::{origin::ClassId, time::Nanos, word::Word};

/// The ring of [`Turnover`] events, in bytes. The daemon empties it at least ten times a second,
/// which is enough for 35,000 connections a second.
pub const RING_SIZE: u32 = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A SYN has passed without the daemon.
    Dialled,
    Opened,
    /// By the server. It may be a socket that is no client's.
    Closed,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Turnover {
    pub at: Nanos,
    /// The socket's. A SYN has none.
    pub cookie: u64,
    /// A close does not tell the client's address, or its class.
    pub address: [u8; 16],
    pub class: ClassId,
    step: u8,
    padding: [u16; 3],
}

impl Turnover {
    pub fn new(step: Step, at: Nanos, cookie: u64, address: [u8; 16], class: ClassId) -> Self {
        Self { at, cookie, address, class, step: step as u8, padding: [0; 3] }
    }

    pub fn step(&self) -> Step {
        [Step::Dialled, Step::Opened, Step::Closed][usize::from(self.step).min(2)]
    }
}

/// All zeroes is a server with no known limit.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Watermark {
    is_counting: Word,
    /// SYNs that have passed without the daemon, less connections that have closed. Both wrap.
    level: Word,
    mark: Word,
}

impl Watermark {
    pub fn is_counting(&self) -> bool {
        self.is_counting.get() != 0
    }

    /// Whether a SYN must come by the daemon.
    pub fn is_reached(&self) -> bool {
        self.is_counting() && self.level().wrapping_sub(self.mark.get()) as i64 >= 0
    }

    pub fn raise(&self) {
        self.level.add(1);
    }

    pub fn lower(&self) {
        self.level.sub(1);
    }

    pub fn level(&self) -> u64 {
        self.level.get()
    }

    /// Lets the level rise by `room` from what it `was`. With none, nothing is counted.
    pub fn set(&self, was: u64, room: Option<i32>) {
        self.mark.set(was.wrapping_add_signed(room.unwrap_or(i32::MAX).into()));
        self.is_counting.set(room.is_some().into());
    }
}
