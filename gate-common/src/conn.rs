//! A connection's states, blind to protocol. One [`Conn`] lives in each socket's storage.
//!
//! Ingress runs without the socket's lock, so it may race with egress or with itself. The start of
//! a request is therefore decided by compare-and-swap, and slots are accounted for by the table.
//! Any other race costs one misjudged request.

use crate::{
    cost::{Meter, Task},
    origin::{Origin, Treatment},
    record::{Awaits, RecordId, State},
    segment::{Packet, Segment, Seq},
    slots::Lane,
    stats::{FailOpen, Stats},
    table::{Entry, Table},
    time::Nanos,
    wire::{Payload, Reader, Status, tls},
    word::Word,
};

/// A newcomer's slot covers its login, its first request, and whatever else it asks this soon.
/// Many drivers begin with a few cheap statements of their own.
const NEW_FOR: Nanos = Nanos::millis(500);

/// A session that rests this many times as long as it works would be run at once by the scheduler.
const LIGHT_RESTS: u64 = 16;
/// A request is far shorter than its lane's usual ones if they cost this many times as much.
const FAR_SHORTER: u64 = 4;

/// How often the daemon is reminded that a connection is a replica's.
const ANNOUNCE_EVERY: Nanos = Nanos::millis(10_000);

/// What a hook works with. The clock is read only when needed, and a cheap request does not.
pub trait Env {
    fn table(&self) -> &Table;
    fn stats(&self) -> &Stats;
    fn now(&self) -> Nanos;
}

/// What ingress must do with a segment, in [`Conn::lane`].
///
/// The lane is no payload here: the compiler may spill an unset one, which the verifier refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pass,
    /// It repeats a segment that is parked.
    Drop,
    /// Pass it, and take a slot whether or not one is free.
    Count,
    /// Take a slot, or park it.
    Admit,
    /// Park it in any case. It cancels a request which may itself be parked, and must follow it.
    Defer,
}

/// Who spoke last.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Nobody,
    Client,
    Server,
    /// The server, to say that it is idle outside a transaction.
    Idle,
}

#[derive(Default)]
#[repr(C)]
pub struct Conn {
    turn: Word,
    record: Word,
    pub origin: Origin,
    established: Nanos,
    /// Kept only while its requests are not cheap.
    idle_since: Nanos,
    /// When it is next due to be announced as a replica's. Zero if it is not one.
    announce_at: Nanos,
    meter: Meter,
    /// The first byte of the next request, or of the parked one.
    expected: Seq,
    /// The end of what the server has sent. Anything before it is a retransmission.
    sent: Seq,
    /// The lane of its latest request.
    pub lane: Lane,
    pub reader: Reader,
    /// Known once a reply has been seen both before and after its encryption.
    pub tls: Option<tls::Overhead>,
    /// How often the server has said idle, up to two: for the login, and for the first request.
    answers: u8,
    /// Its last request went through the line, so the next may follow at once.
    may_follow: bool,
    accepted: bool,
    /// No longer a newcomer.
    settled: bool,
    /// Settled, in a protocol that tells nothing more. Its segments are only counted.
    opaque: bool,
}

impl Conn {
    /// Starts a connection that has just finished its handshake.
    pub fn establish(&mut self, origin: Origin, first_byte_to_send: Seq, now: Nanos) {
        (self.origin, self.sent, self.established) = (origin, first_byte_to_send, now);
    }

    /// Takes on a connection that is older than the gate, at a reply that is understood.
    pub fn adopt(&mut self, origin: Origin, reply: &Segment) {
        self.origin = origin;
        (self.sent, self.answers, self.accepted, self.settled) = (reply.seq, 2, true, true);
    }

    pub fn set_record(&self, id: RecordId) {
        self.record.set(id.0);
    }

    /// A number that stays the same for this connection, and differs for most others.
    pub fn hint(&self) -> u64 {
        self.established.0 ^ u64::from(self.meter.pid().unwrap_or(0))
    }

    pub fn awaits_server(&self) -> Awaits {
        Awaits::Server { pid: self.meter.pid() }
    }

    fn entry<'t>(&self, table: &'t Table) -> Option<Entry<'t>> {
        let id = RecordId(self.record.get());
        if id == RecordId::NONE { None } else { table.find(id) }
    }

    fn is(&self, turn: Turn) -> bool {
        self.turn.get() == turn as u64
    }

    fn is_newcomer(&mut self, env: &impl Env) -> bool {
        if self.settled {
            return false;
        }
        if self.answers > 0 && self.treatment(env) == Treatment::Elastic {
            return false;
        }
        let new = self.answers == 1 || env.now().since(self.established) < NEW_FOR;
        self.settled = !new && self.answers > 1;
        new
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

    /// The client sent data.
    pub fn receive(
        &mut self,
        segment: &Segment,
        packet: &(impl Packet + ?Sized),
        env: &impl Env,
    ) -> Action {
        if self.opaque {
            env.stats().requests.add(1);
            return Action::Pass;
        }
        let entry = self.entry(env.table());
        if let Some(entry) =
            entry.filter(|entry| matches!(entry.state(), State::Waiting | State::Granted))
        {
            // Segments behind the parked one pass, and TCP queues them out of order.
            return if segment.covers(self.expected) {
                repeated(&entry, env)
            } else {
                Action::Pass
            };
        }

        let turn = self.turn.get();
        let from_idle = turn == Turn::Idle as u64;
        // TCP has not checked the sequence number yet.
        if from_idle && !segment.covers(self.expected) {
            return Action::Pass;
        }
        if turn == Turn::Client as u64 || !self.turn.replace(turn, Turn::Client as u64) {
            return Action::Pass;
        }
        let request = Payload::of(packet, segment);
        let protocol = env.table().protocol();
        if self.answers == 0
            && protocol.hear(&mut self.reader, &request)
            && env.table().has_waiting_requests()
        {
            self.release(env);
            self.expected = segment.seq;
            return Action::Defer;
        }
        let goodbye = from_idle && protocol.is_goodbye(&request, self.tls);
        if !goodbye {
            self.count_request(from_idle, tls::is_record(&request), env);
        }

        if let Some(entry) = entry {
            entry.record.touch(self.awaits_server(), env.now());
            return Action::Pass;
        }
        if goodbye || segment.is_fin() {
            return Action::Pass;
        }
        if self.is_newcomer(env) {
            return Action::Count;
        }
        if !from_idle {
            return Action::Pass;
        }
        let treatment = self.treatment(env);
        self.lane = match Lane::for_cost(self.meter.cost()) {
            _ if treatment == Treatment::Elastic => Lane::Elastic,
            Some(lane) => lane,
            None => return Action::Pass,
        };
        self.may_follow = treatment != Treatment::Bypass && !self.goes_first(env);
        if self.may_follow { Action::Admit } else { Action::Count }
    }

    /// Where idleness cannot be seen, each of the client's turns counts as a request.
    fn count_request(&mut self, from_idle: bool, encrypted: bool, env: &impl Env) {
        let stats = env.stats();
        if encrypted {
            stats.tls_turns.add(1);
        }
        if from_idle
            || !env.table().protocol().parks_requests()
            || (encrypted && env.table().is_probe_resting())
        {
            stats.requests.add(1);
        } else if self.answers == 0 && !self.is_newcomer(env) {
            stats.requests.add(1);
            stats.unreadable_requests.add(1);
            stats.unreadable_tls_requests.add(encrypted.into());
        }
    }

    /// Whether a wait in line would be far longer than the wait for a CPU would have been, or would
    /// only let the backend's caches go cold between two short requests.
    fn goes_first(&self, env: &impl Env) -> bool {
        let (slots, cost) = (env.table().slots(self.lane), self.meter.cost().0);
        if self.lane != Lane::Short {
            return cost * FAR_SHORTER < slots.usual_cost().0;
        }
        let rested = env.now().since(self.idle_since).0;
        cost * FAR_SHORTER < slots.usual_cost().0
            || rested > cost * LIGHT_RESTS
            || (self.may_follow && rested < 2 * cost)
    }

    fn treatment(&self, env: &impl Env) -> Treatment {
        env.table().treatment(self.origin.class)
    }

    /// Whether the daemon should be told now that this is a replica's connection.
    pub fn is_due_as_replica(&mut self, env: &impl Env) -> bool {
        if self.announce_at == Nanos(0) || env.now() < self.announce_at {
            return false;
        }
        self.announce_at = Nanos(env.now().0 + ANNOUNCE_EVERY.0);
        true
    }

    /// Whether some of these bytes are being sent for the first time, and could matter.
    pub fn is_new(&self, reply: &Segment) -> bool {
        !self.opaque && reply.end().is_after(self.sent)
    }

    /// The backend that wrote the reply which `task` is sending.
    pub fn writer(&self, task: Task) -> u32 {
        self.meter.pid().filter(|_| self.is(Turn::Server)).unwrap_or(task.pid)
    }

    /// The server sent new data. True if the daemon must be woken.
    pub fn reply(&mut self, segment: &Segment, status: Status, task: Task, env: &impl Env) -> bool {
        self.sent = segment.end();
        if !self.settled && self.meter.pid().is_none() {
            env.table().greeted(env.now());
        }
        let was_idle = self.is(Turn::Idle);
        self.meter.sent(task, !self.is(Turn::Server));

        let entry = self.entry(env.table());
        let parked =
            entry.is_some_and(|entry| matches!(entry.state(), State::Waiting | State::Granted));
        if parked && !segment.ack.is_after(self.expected) {
            // It still works on something older, so the client is pipelining. Leave it alone.
            self.meter.forget();
            return false;
        }

        if matches!(status, Status::AcceptsTls | Status::DeclinesTls) {
            env.table().set_declines_tls(status == Status::DeclinesTls);
        }
        if status == Status::Replicating {
            self.announce_at = self.announce_at.max(Nanos(1));
        }
        if status == Status::Answered {
            self.answers = 2;
            self.opaque = !self.is_newcomer(env);
        }
        if matches!(status, Status::Answered | Status::Failed) {
            self.turn.set(Turn::Server as u64);
            return self.rest(entry, env);
        }
        if status != Status::Idle {
            self.turn.set(Turn::Server as u64);
            return match entry {
                // The parked bytes got in by another way.
                Some(entry) if parked => entry.finish(env.stats(), env.now()),
                Some(entry) => {
                    entry.record.touch(self.awaits_server(), env.now());
                    false
                }
                None => false,
            };
        }

        // Elastic work is charged even if its slot has lapsed.
        let elastic = (self.answers > 0 && self.treatment(env) == Treatment::Elastic)
            .then_some(Lane::Elastic);
        if let Some(lane) = elastic.or(entry.map(|entry| entry.lane())) {
            env.stats().finished(lane).cpu_nanos.add(self.meter.spent().0);
        }
        // A login says nothing of requests. Two answers in a row mean a pipeline.
        if was_idle || self.answers == 0 {
            self.meter.forget();
        } else {
            self.meter.answered();
        }
        self.answers = self.answers.saturating_add(1).min(2);
        if Lane::for_cost(self.meter.cost()).is_some() {
            self.idle_since = env.now();
        }
        self.expected = segment.ack;
        self.turn.set(Turn::Idle as u64);
        self.rest(entry, env)
    }

    /// The server has nothing left to do. Only a newcomer keeps its slot.
    fn rest(&mut self, entry: Option<Entry>, env: &impl Env) -> bool {
        match entry {
            Some(entry) if entry.state() == State::Holding && self.is_newcomer(env) => {
                entry.record.touch(Awaits::Client, env.now());
                false
            }
            _ => self.release(env),
        }
    }

    /// Gives up the slot or the place in line, if any. True if the daemon must be woken.
    pub fn release(&self, env: &impl Env) -> bool {
        let entry = self.entry(env.table());
        self.set_record(RecordId::NONE);
        entry.is_some_and(|entry| entry.finish(env.stats(), env.now()))
    }
}

/// A segment that was parked has come again: the client's retransmission, or the replay.
pub fn repeated(entry: &Entry, env: &impl Env) -> Action {
    let now = env.now();
    match entry.state() {
        State::Waiting if entry.may_keep_waiting(now) => return Action::Drop,
        State::Waiting if entry.end_wait(State::Holding, now) => {
            let stale = env.table().is_stale(now);
            env.stats().failed_open(if stale {
                FailOpen::StaleHeartbeat
            } else {
                FailOpen::LongestWait
            });
        }
        State::Granted => drop(entry.shift(State::Holding)),
        _ => {}
    }
    Action::Pass
}

#[cfg(test)]
mod tests;
