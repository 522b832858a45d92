//! A connection's states, blind to protocol. One [`Conn`] lives in each socket's storage.
//!
//! Ingress runs without the socket's lock, so it may race with egress or with itself. The start of
//! a request is therefore decided by compare-and-swap, and slots are accounted for by the table.
//! Any other race costs one misjudged request.

mod command;
mod reply;
mod request;
#[cfg(test)]
mod tests;

pub use self::request::Action;
use crate::{
    admit::Env,
    backend::Backend,
    commands::Dialogue,
    origin::{ClassId, Origin},
    record::{Awaits, MIN_PATIENCE, RecordId, State},
    segment::{Segment, Seq},
    slots::Lane,
    table::{Entry, Pacing, Table},
    task::Task,
    time::Nanos,
    wire::{Reader, tls},
    word::Word,
};

/// A newcomer's slot covers its login and its first request. Many drivers begin with a few cheap
/// statements of their own, so it also covers the next ones: until the server has spent this long
/// on it, or it has reached this age.
const NEW_UNTIL_SERVED: Nanos = Nanos::millis(500);
const NEW_UNTIL_AGE: Nanos = Nanos::millis(2_000);

/// How often the daemon is reminded that a connection is a replica's.
const ANNOUNCE_EVERY: Nanos = Nanos::millis(10_000);

/// Who spoke last.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Nobody,
    Client,
    Server,
    /// The server, to say that it is idle outside a transaction.
    Idle,
    /// The server, to answer a bare BEGIN.
    Begun,
    /// The client, to say goodbye.
    Leaving,
}

/// Ingress and egress often run on different CPUs. So all that most requests write comes first,
/// and fits one cache line with the 8 bytes that the kernel puts before it.
#[derive(Default)]
#[repr(C)]
pub struct Conn {
    turn: Word,
    backend: Backend,
    /// The first byte of the next request, or of the parked one.
    expected: Seq,
    /// The end of what the server has sent. Anything before it is a retransmission.
    sent: Seq,
    pub reader: Reader,
    /// How often the server has said idle, up to two: for the login, and for the first request.
    answers: u8,
    /// The lane of its latest request.
    pub lane: Lane,
    /// Known once a reply has been seen both before and after its encryption.
    pub tls: Option<tls::Overhead>,
    /// Its latest request came outside a transaction.
    asked_when_idle: bool,
    accepted: bool,
    /// No longer a newcomer.
    settled: bool,
    /// Closed, or settled in a protocol that tells nothing more. Its segments are only counted.
    opaque: bool,
    /// One of Redis's commands waits for its turn, or is having it.
    has_turn: bool,
    /// Its transactions since one went through the line.
    run: u8,
    /// The table's, when its class was last looked up.
    class_epoch: u16,

    record: Word,
    origin: Origin,
    established: Nanos,
    /// While it is new: when it last asked, and how long it has waited for the server in all.
    asked_at: Nanos,
    served_for: Nanos,
    /// Kept only while transactions are paced.
    idle_since: Nanos,
    /// When it is next due to be announced as a replica's. Zero if it is not one.
    announce_at: Nanos,
    pub dialogue: Dialogue,
}

const _: () = assert!(8 + core::mem::offset_of!(Conn, record) == 64);

impl Conn {
    /// Starts a connection that has just finished its handshake, with the record of its SYN.
    pub fn establish(
        &mut self,
        origin: Origin,
        first_byte: Seq,
        syn: Option<Entry>,
        env: &impl Env,
    ) {
        let now = env.now();
        (self.origin, self.sent) = (origin, first_byte);
        (self.established, self.asked_at, self.class_epoch) = (now, now, env.table().class_epoch());
        env.table().asked(now);
        env.stats().established.add(1);
        if let Some(entry) = syn.filter(|entry| entry.state() == State::Holding) {
            entry.record.touch(self.awaits_server(), now);
            return self.set_record(entry.id);
        }
        // A SYN that the client repeated may still be parked.
        if let Some(entry) = syn {
            entry.shift(State::Free);
        }
        // Its slot lapsed during a slow handshake, or it was never given one.
        if let Some(entry) = self.claim(env) {
            entry.shift(State::Holding);
        }
    }

    /// Takes on a connection that is older than the gate, at a reply.
    pub fn adopt(&mut self, origin: Origin, reply: &Segment) {
        self.origin = origin;
        (self.sent, self.answers, self.accepted, self.settled) = (reply.seq, 2, true, true);
    }

    /// Its client, with the class that it has by address, cgroup or login.
    pub fn origin(&self, table: &Table) -> Origin {
        let mut origin = self.origin;
        origin.class = self.class(table);
        origin
    }

    fn class(&self, table: &Table) -> ClassId {
        let by_login = self.task(table).map_or(ClassId::default(), Task::login_class);
        table.first_class(self.origin.class, by_login)
    }

    /// Looks its class up again, if the classes have changed since it last did.
    pub fn follow_classes(&mut self, table: &Table, look_up: impl FnOnce(Origin) -> Origin) {
        if self.class_epoch != table.class_epoch() {
            self.class_epoch = table.class_epoch();
            self.origin = look_up(self.origin);
        }
    }

    fn set_record(&self, id: RecordId) {
        self.record.set(id.0);
    }

    /// A number that stays the same for this connection, and differs for most others.
    fn hint(&self) -> u64 {
        self.established.0 ^ u64::from(self.backend.pid().unwrap_or(0))
    }

    fn awaits_server(&self) -> Awaits {
        Awaits::Server { pid: self.backend.pid() }
    }

    fn entry<'t>(&self, table: &'t Table) -> Option<Entry<'t>> {
        table.find(RecordId(self.record.get()))
    }

    fn task<'t>(&self, table: &'t Table) -> Option<&'t Task> {
        table.tasks().get(self.backend.pid().unwrap_or(0))
    }

    fn is(&self, turn: Turn) -> bool {
        self.turn.get() == turn as u64
    }

    fn is_newcomer(&mut self, env: &impl Env) -> bool {
        if self.settled || self.is_elastic(env.table()) {
            return false;
        }
        // Under a fixed limit its later requests are held back anyway, and exactly.
        let is_fixed = env.table().pacing() == Pacing::All;
        let max_age = if is_fixed { NEW_UNTIL_SERVED } else { NEW_UNTIL_AGE };
        let is_young = env.now().since(self.established) < max_age;
        let new = self.answers == 1 || (is_young && self.served_for < NEW_UNTIL_SERVED);
        self.settled = !new && self.answers > 1;
        new
    }

    /// Its login is not elastic work.
    fn is_elastic(&self, table: &Table) -> bool {
        self.answers > 0 && table.is_elastic(self.class(table))
    }

    /// The server has accepted the connection, or asks for its peer's name again.
    pub fn accepted(&mut self, env: &impl Env) {
        if !self.accepted {
            self.accepted = true;
            let now = env.now();
            env.table().answered();
            env.stats().accept_sojourn.record(now.since(self.established));
            if let Some(entry) = self.entry(env.table()).filter(|_| self.is(Turn::Nobody)) {
                entry.record.touch(Awaits::Client, now);
            }
        }
    }

    /// Whether the daemon should be told now that this is a replica's connection.
    pub fn is_due_as_replica(&mut self, env: &impl Env) -> bool {
        if !self.is_replica() || env.now() < self.announce_at {
            return false;
        }
        self.announce_at = Nanos(env.now().0 + ANNOUNCE_EVERY.0);
        true
    }

    pub fn is_replica(&self) -> bool {
        self.announce_at != Nanos(0)
    }

    /// The client has sent a FIN or a reset.
    pub fn hang_up(&mut self, segment: &Segment, env: &impl Env) {
        let unanswered = self.is(Turn::Client) || (self.is(Turn::Nobody) && !self.accepted);
        // TCP has not checked the segment yet, and a stray one does not know what was sent.
        if self.opaque || !unanswered || segment.ack != self.sent {
            return;
        }
        if let Some(task) = self.task(env.table()) {
            task.abandon();
            env.reweigh(task.pid());
        }
        if !self.settled && env.now().since(self.asked_at) >= MIN_PATIENCE {
            env.stats().left.add(1);
        }
        self.turn.compare_exchange(Turn::Client as u64, Turn::Leaving as u64);
    }

    /// The server has closed it. Nothing would free a slot that the client's last bytes took.
    /// True if the daemon must be woken.
    pub fn close(&mut self, env: &impl Env) -> bool {
        self.opaque = true;
        // A thread may live on, for another connection.
        if let Some(task) = self.task(env.table()) {
            task.part();
        }
        self.release(env)
    }

    /// Gives up the slot or the place in line, if any. True if the daemon must be woken.
    fn release(&self, env: &impl Env) -> bool {
        let entry = self.entry(env.table());
        self.set_record(RecordId::NONE);
        entry.is_some_and(|entry| entry.finish(env.stats(), env.now()))
    }
}
