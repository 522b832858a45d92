//! What a client's bytes do to a connection.

use super::{Conn, Turn};
use crate::{
    abi::Why,
    admit::{self, Env},
    origin::Origin,
    record::State,
    segment::{Packet, Segment},
    slots::Lane,
    stats::FailOpen,
    table::{Entry, Pacing},
    time::Nanos,
    wire::{Intent, Payload, tls},
};

/// A session that has been idle for this long is no part of a convoy, whose members come straight
/// back. It would gain nothing by waiting among them.
const RESTED: Nanos = Nanos::millis(10);
/// In a convoy, a session waits once for so many transactions. That saves grants, and keeps its
/// backend's caches warm. Longer runs would add to the others' wait.
const RUN: u8 = 3;
/// A retransmission that comes this soon after the grant may only have overtaken the replay.
const REPLAY_TAKES: Nanos = Nanos::millis(5);

/// What ingress must do with a segment, in [`Conn::lane`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pass,
    /// It repeats a segment that is parked.
    Drop,
    /// Pass it, and take a slot whether or not one is free.
    Count,
    /// Take a slot, or park it.
    Admit,
    /// Park it in any case. It must follow a parked request that it may cancel, or a kill that is
    /// meant for the request before it.
    Defer,
    /// Park it in any case, for the daemon to look at.
    CheckLogin,
}

impl Action {
    /// Makes the request's record a holder, or tells why it must wait.
    pub fn take_slot(self, entry: &Entry, origin: Origin, env: &impl Env) -> Result<(), Why> {
        match self {
            Self::Defer => Err(Why::MustFollow),
            Self::CheckLogin => Err(Why::PlaintextLogin),
            Self::Admit => admit::take_slot(env, entry, origin).then_some(()).ok_or(Why::NoSlot),
            _ => entry.shift(State::Holding).then_some(()).ok_or(Why::NoSlot),
        }
    }
}

impl Conn {
    /// The client sent data.
    pub fn receive(
        &mut self,
        segment: &Segment,
        packet: &(impl Packet + ?Sized),
        env: &impl Env,
    ) -> Action {
        let table = env.table();
        if (!self.opaque || self.has_turn)
            && let Some(entry) = self.entry(table)
            && matches!(entry.state(), State::Waiting | State::Granted)
        {
            return self.receive_while_parked(&entry, segment, packet, env);
        }
        if self.opaque {
            env.stats().requests.add(1);
            return Action::Pass;
        }

        let turn = self.turn.get();
        let (from_idle, begun) = (turn == Turn::Idle as u64, turn == Turn::Begun as u64);
        // TCP has not checked the sequence number yet.
        if turn == Turn::Client as u64 || ((from_idle || begun) && !segment.covers(self.expected)) {
            return Action::Pass;
        }
        let (request, protocol) = (Payload::of(packet, segment), table.protocol());
        let intent =
            if self.answers > 0 { protocol.intent(&request, self.tls) } else { Intent::Work };
        // A client that is leaving may say so twice: in the protocol, and in TLS.
        if intent == Intent::Silent || (intent == Intent::Goodbye && turn == Turn::Leaving as u64) {
            self.expected = segment.end();
            return Action::Pass;
        }
        let next = if intent == Intent::Goodbye { Turn::Leaving } else { Turn::Client };
        if !self.turn.compare_exchange(turn, next as u64) || intent == Intent::Goodbye {
            return Action::Pass;
        }
        let is_plaintext_login =
            self.answers == 0 && protocol.read_login(&mut self.reader, &request);
        let encrypted = tls::is_record(&request);
        self.begin_request(from_idle, encrypted, env);
        let is_unreadable = encrypted && (table.is_probe_resting() || self.tls.is_none());
        if is_unreadable && !from_idle && !self.settled {
            self.end_unreadable_request(env);
        }
        if is_plaintext_login && table.checks_logins(env.now()) {
            self.release(env);
            (self.lane, self.expected) = (Lane::Newcomers, segment.seq);
            return Action::CheckLogin;
        }

        let may_cancel = intent == Intent::MayCancel && from_idle && table.has_waiting_requests();
        if may_cancel || table.held().has(self.backend.pid()) {
            self.release(env);
            (self.lane, self.expected) = (Lane::Requests, segment.seq);
            return Action::Defer;
        }
        if let Some(entry) = self.entry(table) {
            entry.record.touch(self.awaits_server(), env.now());
            if entry.state() == State::Lapsed && entry.lane() == Lane::Newcomers {
                entry.shift(State::Holding);
            }
            return Action::Pass;
        }
        if segment.is_fin() {
            return Action::Pass;
        }
        self.choose_lane(from_idle, begun, env)
    }

    /// Claims the record that an action other than passing or dropping calls for.
    pub fn claim<'e>(&self, env: &'e impl Env) -> Option<Entry<'e>> {
        let entry = admit::claim(env, self.lane, self.hint(), self.awaits_server())?;
        self.set_record(entry.id);
        if let Some(task) = self.task(env.table()) {
            task.set_record(entry.id);
        }
        Some(entry)
    }

    fn receive_while_parked(
        &self,
        entry: &Entry,
        segment: &Segment,
        packet: &(impl Packet + ?Sized),
        env: &impl Env,
    ) -> Action {
        // Segments behind the parked one pass, and TCP queues them out of order.
        if !segment.covers(self.expected) {
            return Action::Pass;
        }
        if entry.state() == State::Granted
            && !packet.may_be_replay()
            && env.now().since(entry.record.since()) > REPLAY_TAKES
        {
            env.stats().failed_open(FailOpen::ReplayMissed);
        }
        if admit::is_still_parked(env, entry) { Action::Drop } else { Action::Pass }
    }

    /// Where no reply says that the server is idle, the client's next turn is the sign that a
    /// newcomer has been answered.
    fn end_unreadable_request(&mut self, env: &impl Env) {
        self.answers += u8::from(self.answers == 1);
        let has_slot = self.entry(env.table()).is_some_and(|it| it.lane() == Lane::Newcomers);
        if has_slot && !self.is_newcomer(env) {
            self.release(env);
        }
    }

    fn choose_lane(&mut self, from_idle: bool, begun: bool, env: &impl Env) -> Action {
        let pacing = env.table().pacing();
        // A fixed limit is exact, so a newcomer that has lost its slot waits like anybody else.
        let is_limited = from_idle && pacing == Pacing::All;
        let (lane, action) = if self.is_newcomer(env) && !is_limited {
            (Lane::Newcomers, Action::Count)
        } else if from_idle && self.is_elastic(env.table()) {
            (Lane::Elastic, Action::Admit)
        } else if is_limited {
            (Lane::Requests, Action::Admit)
        } else if begun && pacing == Pacing::Transactions {
            let has_rested = env.now().since(self.idle_since) > RESTED;
            self.run = if self.run + 1 < RUN { self.run + 1 } else { 0 };
            (Lane::Requests, if has_rested || self.run > 0 { Action::Count } else { Action::Admit })
        } else {
            return Action::Pass;
        };
        self.lane = lane;
        action
    }

    /// Where idleness cannot be seen, each of the client's turns counts as a request.
    fn begin_request(&mut self, from_idle: bool, encrypted: bool, env: &impl Env) {
        let (table, stats) = (env.table(), env.stats());
        self.asked_when_idle = from_idle;
        if !self.settled {
            self.asked_at = env.now();
        }
        if let Some(task) = self.task(table)
            && task.ask(self.origin.class)
            && task.is_lowered()
        {
            env.reweigh(task.pid());
        }
        stats.turns.add(1);
        if encrypted {
            stats.tls_turns.add(1);
        }
        if from_idle
            || !table.protocol().facts().parks_requests
            || (encrypted && table.is_probe_resting())
        {
            stats.requests.add(1);
        } else if self.answers == 0 && !self.is_newcomer(env) {
            stats.requests.add(1);
            stats.unreadable_requests.add(1);
            stats.unreadable_tls_requests.add(encrypted.into());
        }
    }
}
