//! The thread that runs `admission`, carries out its verdicts and keeps the heartbeat.
//!
//! It runs ahead of the database, so each turn is bounded. It never logs and never waits for a lock.

use std::{
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use gate_common::{
    abi::{Parked, Why},
    record::{RecordId, State},
    slots::Lane,
    stats::FailOpen,
    table::STALE_AFTER,
    task::Activity,
    time::Nanos,
};

use super::{
    act::{
        self,
        cancels::Cancels,
        headroom::HeadroomKeeper,
        parked::{Copies, Kept},
        refuser::RefuserHandle,
        sweep::{missed, sweep},
        weigher::{Orders, WeigherHandle},
    },
    classes::Classes,
    mailbox::Mailbox,
    sense::{
        census::Roster,
        counters::{Counters, Reading},
        crowd::Clients,
    },
    state::{GateState, Report},
};
use crate::{
    admission::{self, Gate, Valve, Verdict, Waiter, turns},
    kernel::{
        clock::Now,
        privileges::{self, Urgency},
        replay::{Packet, Replayer},
        table::{Event, Events},
        wake::wait_to_read,
    },
    servers::Kind,
};

/// The most events, and the most verdicts in each lane, of one turn.
const BATCH: usize = 128;
const MAX_SLEEP: Duration = Duration::from_millis(150);
/// While anybody waits, the thread makes a round this often, to lapse sleepers and to shed. Drops
/// that come due in between share a round: a wake-up for each would double their cost.
const ROUND: Duration = Duration::from_millis(5);
/// In a heavy storm the waiters are fresh anyway, and larger batches make each refusal cheaper.
const SHEDDING_ROUND: Duration = Duration::from_millis(10);
/// Requests' slots turn over in less than a millisecond, so a sleeper among them is missed sooner.
const PACING_ROUND: Duration = Duration::from_millis(2);
/// Some fifty times what a sweep spends on a record, so that a full table cannot take the CPU.
const SWEEP_PAUSE_PER_RECORD: Duration = Duration::from_micros(2);
/// With no reading for this long the watch thread is stuck. The gate must not go on deciding on its
/// last word, so the heartbeat stops.
const BLIND_AFTER: Duration = Duration::from_secs(2);
/// Time for a task that was preempted in the middle of writing an event to finish it.
const HALF_WRITTEN: Duration = Duration::from_micros(100);

/// The other threads, as this one knows them.
pub struct Peers {
    pub readings: Mailbox<(Reading, Roster)>,
    pub refuser: RefuserHandle,
    pub weigher: WeigherHandle,
}

pub struct Granter {
    state: Arc<GateState>,
    peers: Peers,
    /// Those that the gate has been told of.
    classes: Arc<Classes>,
    gate: Gate<RecordId>,
    counters: Counters,
    clients: Clients,
    copies: Copies,
    cancels: Cancels,
    headroom: HeadroomKeeper,
    events: Events,
    ring_was_readable: bool,
    replayer: Replayer,
    last_reading: Option<Instant>,
    next_round: Instant,
    next_sweep: Instant,
    report: Report,
}

impl Granter {
    pub fn new(
        state: Arc<GateState>,
        peers: Peers,
        events: Events,
        headroom: HeadroomKeeper,
        replayer: Replayer,
        cpus: f64,
    ) -> Self {
        let (now, classes) = (Now::read(), state.classes());
        let gate = Gate::new(classes.config.policy(), cpus, now.instant);
        act::publish(gate.plan(), &state.table);
        let mut granter = Self {
            report: Report::new(gate.plan().clone()),
            counters: Counters::default(),
            clients: Clients::default(),
            copies: Copies::default(),
            cancels: Cancels::default(),
            next_round: now.instant,
            next_sweep: now.instant,
            last_reading: None,
            ring_was_readable: false,
            state,
            peers,
            classes,
            gate,
            events,
            headroom,
            replayer,
        };
        granter.turn(now);
        granter
    }

    pub fn run(mut self) {
        privileges::schedule(Urgency::First);
        while !self.state.is_stopping() {
            let now = Now::read();
            if self.state.table.is_stale(now.stamp) {
                // The kernel side has been passing everything, so these sojourns mean nothing.
                self.step_aside(now);
            }
            if self.turn(now) {
                self.sleep();
            }
        }
        self.state.table.stop();
        self.step_aside(Now::read());
    }

    /// False if there is more to do at once.
    fn turn(&mut self, now: Now) -> bool {
        if self.last_reading.is_none_or(|last| now.instant - last < BLIND_AFTER) {
            self.state.table.beat(now.stamp);
        }
        let mut done = self.receive(now);
        self.headroom.catch_up(&self.state, &self.classes, self.gate.plan(), now);
        let is_round = now.instant >= self.next_round;
        if is_round {
            self.round(now);
        }
        for lane in Lane::ALL {
            done &= self.advance(lane, now);
        }
        self.headroom.publish(&self.state, now.instant);
        self.follow_with_cancels(now);
        if (is_round || self.copies.is_empty())
            && let Ok(mut published) = self.state.report.try_lock()
        {
            published.clone_from(&self.report);
        }
        done
    }

    fn round(&mut self, now: Now) {
        let plan = self.gate.plan();
        self.next_round = now.instant
            + match plan.state {
                _ if self.state.table.has_waiting_requests() => PACING_ROUND,
                admission::State::Overload if plan.drop_pace.1 < ROUND => SHEDDING_ROUND,
                _ => ROUND,
            };
        let classes = self.state.classes.try_lock().map(|classes| classes.clone()).ok();
        if let Some(classes) = classes.filter(|classes| !Arc::ptr_eq(classes, &self.classes)) {
            self.gate.set_policy(classes.config.policy(), now.instant);
            self.classes = classes;
            self.publish();
        }
        if let Some((reading, roster)) = self.peers.readings.take() {
            self.tick(reading, roster, now);
        } else if !self.copies.is_empty() && now.instant >= self.next_sweep {
            let counts = Lane::ALL.map(|lane| self.state.table.slots(lane).count());
            let records: u32 = counts.iter().map(|count| count.holders + count.waiters).sum();
            self.next_sweep = now.instant + SWEEP_PAUSE_PER_RECORD * records;
            self.sweep(now);
        }
        if !self.gate.plan().is_enforcing() {
            self.let_all_in(Verdict::Grant, now);
        }
    }

    fn tick(&mut self, reading: Reading, roster: Roster, now: Now) {
        let table = &self.state.table;
        let counts = Lane::ALL.map(|lane| table.slots(lane).count());
        // Nothing announces a waiter that has left, and a flood of them must not pile up.
        if self.copies.len() > 2 * counts.iter().map(|count| count.waiters as usize).sum::<usize>()
        {
            let waits = |id| table.find(id).is_some_and(|entry| entry.state() == State::Waiting);
            self.gate.retain(|&id| waits(id), now.instant);
            self.copies.retain(waits);
        }
        (self.last_reading, self.report.elastic_share) = (Some(now.instant), reading.elastic_share);
        let (holders, lapsed) = (counts.map(|count| count.holders), self.sweep(now));
        let seen = self.counters.observe(table, reading, holders, lapsed, now.stamp);
        self.gate.charge_elastic(self.counters.elastic_cpu(table), now.instant);

        let orders = Orders { weights: self.gate.tick(&seen, now.instant).weights.clone(), roster };
        if !orders.is_empty() || table.is_yielding() {
            self.peers.weigher.send(orders);
        }
        self.report.occupancy = self.headroom.tick(now.instant);
        self.report.valves = self.clients.heaviest(&self.gate);
        self.report.valve_overflows = Lane::ALL.map(|it| self.gate.queue(it).merged()).iter().sum();
        self.publish();
    }

    fn publish(&mut self) {
        act::publish(self.gate.plan(), &self.state.table);
        self.report.plan.clone_from(self.gate.plan());
    }

    fn sweep(&self, now: Now) -> u32 {
        let (table, kind) = (&self.state.table, Kind::of(self.state.table.protocol()));
        // Only a task that may be asleep is worth a read of `/proc`.
        let may_sleep =
            |pid| table.tasks().get(pid).is_none_or(|it| it.activity() == Activity::Asleep);
        sweep(table, &self.gate, |pid| may_sleep(pid).then(|| kind.sleep(pid))?, now.stamp)
    }

    fn sleep(&mut self) {
        // The table also counts waiters whose packets are still on their way through the ring.
        let waiting = Lane::ALL.iter().any(|&it| self.state.table.slots(it).count().waiters > 0);
        let timeout = if waiting || !self.copies.is_empty() || !self.cancels.is_empty() {
            self.next_round.saturating_duration_since(Instant::now())
        } else {
            MAX_SLEEP
        };
        let [ring, woken] =
            wait_to_read([self.events.as_fd(), self.state.grant_thread.as_fd()], timeout);
        self.ring_was_readable = ring;
        if woken {
            self.state.grant_thread.clear();
            self.next_round = self.next_round.min(Instant::now());
        }
    }

    /// Queues what ingress has parked. False if there is more.
    fn receive(&mut self, now: Now) -> bool {
        let (mut parked, mut cancels) = (Vec::new(), Vec::new());
        let count = self.events.drain(BATCH, |event| match event {
            Event::Parked(head, bytes) => parked.push((head, Packet::parse(bytes))),
            Event::Cancel(cancel) => cancels.push(cancel),
            Event::StreamEnd(end) => {
                self.peers.refuser.replicas().lost(end.origin.client, now.instant)
            }
            Event::Replica(origin) => {
                self.peers.refuser.replicas().seen(origin.client, now.instant)
            }
        });
        parked.into_iter().for_each(|(head, packet)| self.arrive(head, packet, now));
        for cancel in cancels {
            self.cancels.signal_again(cancel, &self.state.table, now.instant);
            self.carry_out(cancel.id, Verdict::Grant, now);
        }
        if std::mem::take(&mut self.ring_was_readable) && count == 0 {
            // An event is half written, perhaps by the very task that this thread has preempted.
            std::thread::sleep(HALF_WRITTEN);
        }
        count < BATCH
    }

    fn arrive(&mut self, head: Parked, packet: Option<Packet>, now: Now) {
        let (table, origin) = (&self.state.table, head.origin);
        let Some(entry) = table.find(head.id).filter(|it| it.state() == State::Waiting) else {
            return;
        };
        let (lane, since) = (entry.lane(), now.instant - now.since(entry.record.since()));
        let Some(packet) = packet else {
            // The client's retransmission takes its place. Anybody can send a damaged SYN.
            if lane == Lane::Newcomers {
                entry.shift(State::Free);
            } else if missed(&entry, table) {
                table.saw_damage(head.size.into(), now.stamp);
                self.counters.copy_damaged();
            }
            return;
        };
        self.clients.note(origin, packet.client().ip());
        let packet = match head.why() {
            Why::Refuse => packet.into_bare_syn(),
            Why::PlaintextLogin
                if self.peers.refuser.cuts_off(origin, packet.payload(), now.instant) =>
            {
                packet.into_fin()
            }
            _ => packet,
        };
        self.copies
            .insert(head.id, Kept { packet, interface: head.interface, class: origin.class });
        if head.why() == Why::Refuse {
            self.gate.turned_away(now.instant);
            return self.carry_out(head.id, Verdict::Shed, now);
        }
        if head.why() == Why::PlaintextLogin {
            return self.carry_out(head.id, Verdict::Grant, now);
        }
        self.report.parked[lane as usize] += 1;
        self.report.class(origin.class).parked += 1;
        let replicas = self.peers.refuser.replicas();
        if self.copies.is_over_budget() {
            self.carry_out(head.id, Verdict::Overflow(FailOpen::TableFull), now);
        } else if head.why() == Why::MustFollow {
            self.cancels.follow(head.id, since);
        } else if lane == Lane::Newcomers && replicas.expects(origin.client, now.instant) {
            self.carry_out(head.id, Verdict::Grant, now);
        } else {
            let class = self.classes.get(origin.class);
            let valve = Valve { priority: class.priority, wait: class.wait, client: origin.client };
            let depth = self.gate.arrive(lane, Waiter { since, valve, item: head.id }, now.instant);
            self.report.valve_depth.record(depth);
        }
    }

    /// False if more verdicts are due.
    fn advance(&mut self, lane: Lane, now: Now) -> bool {
        if lane == Lane::Elastic && !self.gate.queue(lane).is_empty() {
            self.gate.charge_elastic(self.counters.elastic_cpu(&self.state.table), now.instant);
            let gap = self.gap_between_turns(now);
            if !gap.is_zero() {
                self.next_round = self.next_round.min(now.instant + gap);
                return true;
            }
        }
        for _ in 0..BATCH {
            let holders = self.state.table.slots(lane).count().holders;
            let Some((waiter, verdict)) = self.gate.advance(lane, holders, now.instant) else {
                return true;
            };
            let may_enter = lane == Lane::Newcomers && verdict == Verdict::Grant;
            let is_kept_out = may_enter && self.keeps_out(waiter.item, now);
            let verdict = if is_kept_out { Verdict::Shed } else { verdict };
            if let Some(class) =
                self.copies.class_of(waiter.item).filter(|_| verdict != Verdict::Shed)
            {
                self.report.class(class).sojourn.record(now.instant - waiter.since);
            }
            self.carry_out(waiter.item, verdict, now);
        }
        false
    }

    /// Whether the server's last connections are kept from this waiter. If so, the refuser is told.
    fn keeps_out(&mut self, id: RecordId, now: Now) -> bool {
        let entry = self.state.table.find(id).filter(|it| it.state() == State::Waiting);
        let Some((entry, kept)) = entry.zip(self.copies.get(id)) else { return false };
        let (address, class) = (kept.packet.client().ip(), self.classes.get(kept.class));
        let refuses = self.headroom.refuses(address, class, now.instant);
        entry.record.for_headroom.set(refuses.into());
        refuses
    }

    /// How much longer Redis's next slow command must wait. For other servers it is zero.
    fn gap_between_turns(&self, now: Now) -> Duration {
        let it = self.state.table.commands();
        let [since_end, since_other] =
            [&it.turn_ended, &it.other_asked].map(|at| now.since(Nanos(at.get())));
        turns::gap_left(Duration::from_nanos(it.turn_nanos.get()), since_end, since_other)
    }

    fn follow_with_cancels(&mut self, now: Now) {
        if self.cancels.is_empty() {
            return;
        }
        let queues = [Lane::Requests, Lane::Elastic].map(|lane| self.gate.queue(lane));
        let oldest = queues.iter().filter_map(|queue| Some(queue.oldest()?.0)).min();
        for id in self.cancels.take_due(oldest, &self.state.table, now.instant) {
            self.carry_out(id, Verdict::Grant, now);
        }
    }

    fn carry_out(&mut self, id: RecordId, verdict: Verdict, now: Now) {
        let Some(Kept { packet, interface, .. }) = self.copies.take(id) else { return };
        let table = &self.state.table;
        let state = if verdict == Verdict::Shed { State::Shed } else { State::Granted };
        // Its connection may have ended, or a retransmission may have passed.
        if !table.find(id).is_some_and(|entry| entry.end_wait(state, now.stamp)) {
            return;
        }
        if let Verdict::Overflow(reason) = verdict {
            table.stats(0).failed_open(reason);
        }
        self.counters.replay_sent();
        if self.replayer.replay(packet, interface, now.instant).is_err()
            && let Some(entry) = table.find(id)
        {
            missed(&entry, table);
        }
    }

    /// Lets every waiter in. With the heartbeat stale, no more arrive.
    fn step_aside(&mut self, now: Now) {
        while !self.receive(now) {}
        self.let_all_in(Verdict::Overflow(FailOpen::StaleHeartbeat), now);
    }

    fn let_all_in(&mut self, verdict: Verdict, now: Now) {
        let waiters = self.gate.drain(now.instant).map(|waiter| waiter.item);
        for id in Vec::from_iter(waiters.chain(self.cancels.drain())) {
            self.carry_out(id, verdict, now);
        }
    }
}

const _: () = assert!(3 * MAX_SLEEP.as_nanos() <= STALE_AFTER.0 as u128);
