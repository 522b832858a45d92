//! The thread that carries out the gate's verdicts and keeps its heartbeat.
//!
//! It runs ahead of the database, so each turn is bounded. It never logs and never waits for a lock.

use std::{
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering, mpsc::Receiver},
    time::{Duration, Instant},
};

use gate_common::{
    abi::Parked,
    origin::Origin,
    record::{RecordId, State},
    slots::{Lane, Slots},
    stats::FailOpen,
    table::{STALE_AFTER, Stance},
    wire::postgres::cancelled_pid,
};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::{
    cancels::Cancels,
    classes::Classes,
    crowd::Census,
    gate::Shared,
    parked::{Copies, Kept},
    report::Report,
    sweep::Sweeper,
    watch::Reading,
};
use crate::{
    admission::{Gate, Load, TICK, Valve, Verdict, Wait, Waiter},
    kernel::{
        clock::Now,
        privileges::{self, Urgency},
        replay::{Packet, Replayer},
        table::{Event, Events},
    },
};

/// The most events, and the most verdicts in each lane, of one turn.
const BATCH: usize = 128;
const LONGEST_SLEEP: Duration = Duration::from_millis(150);
/// While anybody waits, the thread makes a round this often, to lapse sleepers and to shed. Drops
/// that come due in between share a round: a wake-up for each would double their cost.
const ROUND: Duration = Duration::from_millis(5);
/// In a heavy storm the waiters are fresh anyway, and larger batches make each refusal cheaper.
const SHEDDING_ROUND: Duration = Duration::from_millis(10);
const BLIND_AFTER: Duration = Duration::from_secs(2);

pub struct Granter {
    shared: Arc<Shared>,
    /// Those that the gate has been told of.
    classes: Arc<Classes>,
    gate: Gate<RecordId>,
    census: Census,
    copies: Copies,
    cancels: Cancels,
    events: Events,
    ring_was_readable: bool,
    replayer: Replayer,
    readings: Receiver<Reading>,
    last_reading: Instant,
    sweeper: Sweeper,
    next_round: Instant,
    report: Report,
}

impl Granter {
    pub fn new(
        shared: Arc<Shared>,
        events: Events,
        replayer: Replayer,
        readings: Receiver<Reading>,
        cpus: f64,
    ) -> Self {
        let (now, classes) = (Now::read(), shared.classes());
        let mut granter = Self {
            gate: Gate::new(classes.config.policy(), cpus, now.instant),
            classes,
            census: Census::default(),
            copies: Copies::default(),
            cancels: Cancels::default(),
            sweeper: Sweeper::new(shared.table.clone()),
            next_round: now.instant,
            last_reading: now.instant,
            ring_was_readable: false,
            report: Report::default(),
            shared,
            events,
            replayer,
            readings,
        };
        granter.turn(now);
        granter
    }

    pub fn run(mut self) {
        privileges::schedule(Urgency::First);
        while !self.shared.is_stopping() {
            let now = Now::read();
            if self.shared.table.is_stale(now.stamp) {
                // The kernel side has been passing everything, so these sojourns mean nothing.
                self.step_aside(now);
            }
            if self.turn(now) {
                self.sleep();
            }
        }
        self.shared.table.stop();
        self.step_aside(Now::read());
    }

    /// False if there is more to do at once.
    fn turn(&mut self, now: Now) -> bool {
        self.shared.table.beat(now.stamp);
        let mut done = self.receive(now);
        let is_round = now.instant >= self.next_round;
        if is_round {
            self.round(now);
        }
        for lane in Lane::ALL {
            done &= self.advance(lane, now);
        }
        if (is_round || !self.gate.has_waiters())
            && let Ok(mut published) = self.shared.report.try_lock()
        {
            self.report.update(&self.gate, self.sweeper.lapses(), now.instant);
            published.clone_from(&self.report);
        }
        done
    }

    fn round(&mut self, now: Now) {
        let only_sheds = self.gate.is_overloaded()
            && self.gate.drop_pace().1 < ROUND
            && !self.shared.table.has_waiting_requests();
        self.next_round = now.instant + if only_sheds { SHEDDING_ROUND } else { ROUND };
        if let Ok(classes) = self.shared.classes.try_lock() {
            self.classes.clone_from(&classes);
            self.gate.set_policy(classes.config.policy());
        }
        if self.shared.moved.swap(false, Ordering::Relaxed) {
            self.gate.forgive_replays(now.instant);
        }
        self.shared.table.set_stance(self.gate.stance());
        if self.gate.stance() != Stance::Enforcing {
            self.let_all_in(Verdict::Grant, now);
        }
        if let Some(reading) = self.reading(now) {
            let observation = self.sweeper.observe(&mut self.gate, &reading, now);
            self.gate.observe(&observation, now.instant);
            self.report.elastic_share = reading.elastic_share;
            self.gate.charge_elastic(self.sweeper.elastic_cpu(), now.instant);
            self.report.valves = self.census.heaviest(&self.gate);
            for lane in Lane::REQUESTS {
                self.shared.table.slots(lane).set_usual_cost(self.gate.usual_cost(lane).into());
            }
        } else if self.gate.has_waiters() {
            self.sweeper.sweep(&self.gate, now);
        }
        while let Some(id) = self.cancels.pop_due(now.instant) {
            self.carry_out(id, Verdict::Grant, now);
        }
    }

    /// If the watch thread is stuck, the gate must not go on shedding on its last word.
    fn reading(&mut self, now: Now) -> Option<Reading> {
        if let Ok(reading) = self.readings.try_recv() {
            self.last_reading = now.instant;
            return Some(reading);
        }
        (now.instant - self.last_reading > BLIND_AFTER).then(|| {
            self.last_reading += TICK;
            Reading {
                load: Load::idle(self.gate.load().cpus),
                elastic_share: self.report.elastic_share,
            }
        })
    }

    fn sleep(&mut self) {
        // The table also counts waiters whose packets are still on their way through the ring.
        let waiting =
            Lane::ALL.iter().any(|&lane| self.shared.table.slots(lane).count().waiters > 0);
        let to_round = self.next_round.saturating_duration_since(Instant::now());
        let timeout = if waiting || self.gate.has_waiters() || !self.cancels.is_empty() {
            to_round
        } else {
            LONGEST_SLEEP
        };
        let mut fds = [self.events.as_fd(), self.shared.bell.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // An interruption only makes for an early turn.
        let _ = ppoll(&mut fds, Some(timeout.into()), None);
        let [ring, bell] = fds.map(|fd| fd.any() == Some(true));
        self.ring_was_readable = ring;
        if bell {
            let _ = self.shared.bell.read();
            self.next_round = self.next_round.min(Instant::now());
        }
    }

    /// Queues what ingress has parked. False if there is more.
    fn receive(&mut self, now: Now) -> bool {
        let mut parked = Vec::new();
        let count = self.events.drain(BATCH, |event| match event {
            Event::Parked(head, bytes) => parked.push((head, Packet::parse(bytes))),
            Event::Replica(origin) => {
                self.shared.refuser.replicas().seen(origin.client, now.instant)
            }
        });
        parked.into_iter().for_each(|(head, packet)| self.arrive(head, packet, now));
        if std::mem::take(&mut self.ring_was_readable) && count == 0 {
            // An event is half written, perhaps by the very task that this thread has preempted.
            std::thread::sleep(Duration::from_micros(100));
        }
        count < BATCH
    }

    fn arrive(&mut self, head: Parked, packet: Option<Packet>, now: Now) {
        let Some(entry) =
            self.shared.table.find(head.id).filter(|entry| entry.state() == State::Waiting)
        else {
            return;
        };
        let Some(packet) = packet else {
            // The client's retransmission takes its place. Anybody can send a damaged SYN.
            if entry.lane() == Lane::Newcomers {
                entry.shift(State::Free);
                return;
            }
            self.shared.table.saw_damage(head.size, now.stamp);
            return self.sweeper.discard(&entry);
        };
        let (lane, since) = (entry.lane(), now.instant - now.since(entry.record.since()));
        self.census.note(head.origin, packet.client().ip());
        let cancelled = cancelled_pid(packet.payload()).filter(|_| lane == Lane::Newcomers);
        self.copies
            .insert(head.id, Kept { packet, interface: head.interface, class: head.origin.class });
        if let Some(pid) = cancelled {
            let first = self.cancels.arrive(head.id, pid, &self.shared.table, now.instant);
            return self.carry_out(first, Verdict::Grant, now);
        }
        self.report.parked[lane as usize] += 1;
        self.report.class(head.origin.class).parked += 1;
        if self.copies.is_over_budget() {
            return self.carry_out(head.id, Verdict::Overflow(FailOpen::TableFull), now);
        }
        let waiter = Waiter { since, valve: self.valve(head.origin, now), item: head.id };
        let depth = self.gate.arrive(lane, waiter, now.instant);
        self.report.valve_depth.record(depth);
    }

    fn valve(&self, origin: Origin, now: Now) -> Valve {
        let class = self.classes.get(origin.class);
        let wait = if self.shared.refuser.replicas().expects(origin.client, now.instant) {
            Wait::Patient
        } else {
            class.wait
        };
        Valve { priority: class.priority, wait, client: origin.client }
    }

    /// False if more verdicts are due.
    fn advance(&mut self, lane: Lane, now: Now) -> bool {
        let mut width = self.gate.width(lane, now.instant);
        if lane == Lane::Elastic && self.gate.stance() == Stance::Enforcing {
            if !self.gate.queue(lane).is_empty() {
                self.gate.charge_elastic(self.sweeper.elastic_cpu(), now.instant);
            }
            // Each request must come by here, so that the one before it has been charged.
            width = if width == Slots::OPEN { width } else { 0 };
        }
        self.shared.table.slots(lane).set_width(width);
        for _ in 0..BATCH {
            let holders = self.shared.table.slots(lane).count().holders;
            let Some((waiter, verdict)) = self.gate.advance(lane, holders, now.instant) else {
                return true;
            };
            if let Some(class) =
                self.copies.class_of(waiter.item).filter(|_| verdict != Verdict::Shed)
            {
                self.report.class(class).sojourn.record(now.instant - waiter.since);
            }
            self.carry_out(waiter.item, verdict, now);
        }
        false
    }

    fn carry_out(&mut self, id: RecordId, verdict: Verdict, now: Now) {
        let Some(Kept { packet, interface, .. }) = self.copies.take(id) else { return };
        let table = &self.shared.table;
        let state = if verdict == Verdict::Shed { State::Shed } else { State::Granted };
        // Its connection may have ended, or a retransmission may have passed.
        if !table.find(id).is_some_and(|entry| entry.end_wait(state, now.stamp)) {
            return;
        }
        if let Verdict::Overflow(reason) = verdict {
            table.stats(0).failed_open(reason);
        }
        self.gate.replay_sent();
        if self.replayer.replay(packet, interface, now.instant).is_err()
            && let Some(entry) = table.find(id)
        {
            self.sweeper.missed(&entry);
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

const _: () = assert!(3 * LONGEST_SLEEP.as_nanos() <= STALE_AFTER.0 as u128);
