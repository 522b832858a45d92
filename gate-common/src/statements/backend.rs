//! What is known of one backend.

use crate::{origin::Match, word::Word};

/// What a client, an application, a shape or a tag means for a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub class: Match,
    /// A throttle's number, or zero.
    pub throttle: u8,
}

impl Label {
    pub const NONE: Self = Self { class: Match::NONE, throttle: 0 };

    /// [`Label::NONE`] is zero, so a fresh entry means nothing.
    pub fn pack(self) -> u64 {
        u64::from(self.throttle) << 32 | u64::from(self.class.0 ^ Match::NONE.0)
    }

    pub fn unpack(word: u64) -> Self {
        Self { class: Match(word as u32 ^ Match::NONE.0), throttle: (word >> 32) as u8 }
    }
}

#[repr(C)]
pub struct Backend {
    /// The server's own stamp of its start, which tells it from an earlier one with its PID.
    pub(super) born: Word,
    /// The daemon's hash of its user, database and address. Zero until the daemon has seen it.
    pub client: Word,
    /// The client's [`Label`].
    pub label: Word,
    pub(super) ticket: Word,
    /// The [`Ticket`](super::Ticket) of the statement that the daemon wants cancelled.
    pub(super) order: Word,
    /// When its last statement began. Zero if the probe has seen none.
    pub started: Word,
    // The rest is written only in the backend's own context.
    pub(super) flags: Word,
    pub(super) shape: Word,
    /// The server's number for "running", which differs between its versions.
    pub(super) running: Word,
    /// One more than the place of the key that its CPU time goes to, or zero.
    pub(super) key: Word,
    /// Its CPU time as of the last charge.
    pub(super) cpu: Word,
    /// Its time spent waiting for a CPU, as of its last report. Zero before the first.
    pub(super) waited: Word,
}
