//! The table by which the kernel side refuses PostgreSQL's statements, and the daemon steers it.
//!
//! The daemon lists keys, rules and throttles. The probe looks them up, counts, and never waits.

mod backend;
mod index;
mod judge;
#[cfg(test)]
mod tests;
mod ticket;

pub use self::{
    backend::{Backend, Label},
    index::{Entry, Index},
    judge::{Clock, Request},
    ticket::{Claims, Ticket},
};
use crate::{
    origin::{CLASSES, ClassId, Match},
    shape::{Hash, ShapeId},
    stats::opaque,
    time::Nanos,
    word::Word,
};

/// Without a heartbeat for this long, nothing is refused. It is four of the daemon's ticks.
const STALE_AFTER: Nanos = Nanos::millis(400);
/// A statement that has run for longer tells nothing of what a new one would cost.
pub const OLD_AFTER: Nanos = Nanos::millis(1000);

/// A backend that finds no place is never refused. That begins at about half of this many.
pub const BACKENDS: usize = 8192;
pub const KEYS: usize = 1024;
const RULES: usize = 4096;
/// Number zero stands for no throttle.
pub const THROTTLES: usize = 128;
/// The server keeps no more of an application's name, with the closing zero.
pub const NAME_LENGTH: usize = 64;

/// All zeroes is an empty table with a stale heartbeat.
#[repr(C)]
pub struct StatementTable {
    heartbeat: Word,
    pub server: Globals,
    /// How many statements of heavy keys are running.
    heavy: Word,
    pub throttles: [Throttle; THROTTLES],
    /// For what has no key of its own, by class.
    pub rests: [Key; CLASSES],
    pub keys: Index<Key, KEYS>,
    /// The [`Label`] of each shape, tag or application that a class or a throttle names.
    pub rules: Index<Word, RULES>,
    /// By PID.
    pub backends: Index<Backend, BACKENDS>,
}

/// Where the server's variables lie. All of its processes are forks of one, so they agree.
#[repr(C)]
pub struct Globals {
    /// What lies at `server_start`. It tells this server from any other that runs the same file.
    pub started: Word,
    pub server_start: Word,
    pub backend_start: Word,
    pub client_port: Word,
    pub is_walsender: Word,
    pub application: Word,
    pub active_portal: Word,
    /// Not zero once the transaction has written.
    pub written: Word,
}

/// Statements that are counted and limited together.
#[repr(C)]
pub struct Key {
    /// Zero unless the key is heavy. Then it is refused while this many heavy statements run.
    pub limit: Word,
    /// If not zero, it is also refused after waiting this long for a CPU. Short statements run
    /// one after another, so their queue stands before the probe and not behind it.
    pub max_wait_nanos: Word,
    pub offered: Word,
    pub refused: Word,
    /// Those that ran to their end before they were old, and their CPU time.
    pub finished: Word,
    pub cpu_nanos: Word,
    /// One more than the shape that was last offered.
    last_shape: Word,
}

impl Key {
    pub fn take_last_shape(&self) -> Option<ShapeId> {
        let shape = self.last_shape.get().checked_sub(1)?;
        self.last_shape.set(0);
        Some(ShapeId(shape as u32))
    }
}

#[repr(C)]
pub struct Throttle {
    pub limit: Word,
    pub refused: Word,
    running: Word,
}

/// Names a key: a client's statements of one shape, or with none, the rest of that client's.
pub fn key_id(client: Hash, application: Hash, class: ClassId, shape: Option<ShapeId>) -> u64 {
    let shape = shape.map_or(u64::MAX, |shape| shape.0.into());
    client.word(application.0).word(class.0.into()).word(shape).0
}

pub fn shape_rule(shape: ShapeId) -> Hash {
    Hash::EMPTY.word(shape.0.into())
}

/// `name` is padded with zeroes.
pub fn application_rule(name: &[u64; NAME_LENGTH / 8]) -> Hash {
    name.iter().fold(Hash::EMPTY, |hash, &word| hash.word(word))
}

impl StatementTable {
    pub fn beat(&self, now: Nanos) {
        self.heartbeat.set(now.0);
    }

    fn is_stale(&self, now: Nanos) -> bool {
        now.since(Nanos(self.heartbeat.get())) > STALE_AFTER
    }

    pub fn label(&self, rule: Hash) -> Label {
        self.rules.get(rule.0).map_or(Label::NONE, |word| Label::unpack(word.get()))
    }

    pub fn first_class_of(&self, tags: &[Hash]) -> Match {
        tags.iter().map(|&tag| self.label(tag).class).fold(Match::NONE, Match::min)
    }

    pub fn throttle(&self, number: u8) -> &Throttle {
        &self.throttles[opaque(usize::from(number)) % THROTTLES]
    }

    /// Listed keys come first, and then the classes' rests.
    pub fn key_at(&self, place: usize) -> &Key {
        if place < KEYS { &self.keys.at(place).value } else { &self.rests[opaque(place) % CLASSES] }
    }
}
