//! The thread that carries out the gate's verdicts and keeps its heartbeat.
//!
//! It runs ahead of the database, so each turn is bounded. It never logs and never waits for a lock.

use std::{
    os::fd::AsFd,
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use gate_common::{
    abi::Parked,
    record::{RecordId, State},
    slots::Lane,
    stats::FailOpen,
    table::STALE_AFTER,
};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::{gate::Shared, report::Report, sweep::Sweeper};
use crate::{
    admission::{Gate, Load, Verdict, Waiter},
    kernel::{
        clock::Now,
        privileges::{self, Urgency},
        replay::{Packet, Replayer},
        table::Events,
    },
};

/// The most events, and the most verdicts in each lane, of one turn.
const BATCH: usize = 128;
/// The most payload that the daemon keeps for waiters.
const MOST_PARKED_BYTES: usize = 16 << 20;
const LONGEST_SLEEP: Duration = Duration::from_millis(150);
/// While anybody waits, the thread makes a round this often, to lapse sleepers and to shed. Drops
/// that come due in between share a round: a wake-up for each would double their cost.
const ROUND: Duration = Duration::from_millis(5);

/// A parked segment.
#[derive(Debug)]
pub struct Copy {
    id: RecordId,
    packet: Packet,
    interface: u32,
}

pub struct Granter {
    shared: Arc<Shared>,
    gate: Gate<Copy>,
    events: Events,
    replayer: Replayer,
    loads: Receiver<Load>,
    sweeper: Sweeper,
    next_sweep: Instant,
    parked_bytes: usize,
    report: Report,
}

impl Granter {
    pub fn new(
        shared: Arc<Shared>,
        events: Events,
        replayer: Replayer,
        loads: Receiver<Load>,
        cpus: f64,
    ) -> Self {
        let now = Now::read();
        let mut granter = Self {
            gate: Gate::new(shared.config.limit, cpus, now.instant),
            sweeper: Sweeper::new(shared.table.clone()),
            next_sweep: now.instant,
            parked_bytes: 0,
            report: Report::default(),
            shared,
            events,
            replayer,
            loads,
        };
        granter.turn(now);
        granter
    }

    pub fn run(mut self) {
        privileges::run(Urgency::First);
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
        if let Ok(load) = self.loads.try_recv() {
            let observation = self.sweeper.observe(&mut self.gate, load, now);
            self.gate.observe(&observation, now.instant);
        } else if self.gate.has_waiters() && now.instant >= self.next_sweep {
            self.sweeper.sweep(&mut self.gate, now);
            self.next_sweep = now.instant + ROUND;
        }
        for lane in Lane::ALL {
            done &= self.advance(lane, now);
        }
        if let Ok(mut published) = self.shared.report.try_lock() {
            self.report.update(&self.gate, self.sweeper.lapses(), now.instant);
            published.clone_from(&self.report);
        }
        done
    }

    fn sleep(&self) {
        // The table also counts waiters whose packets are still on their way through the ring.
        let waiting =
            Lane::ALL.iter().any(|&lane| self.shared.table.slots(lane).count().waiters > 0);
        let timeout = if waiting || self.gate.has_waiters() { ROUND } else { LONGEST_SLEEP };
        let mut fds = [self.events.as_fd(), self.shared.bell.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // An interruption only makes for an early turn.
        let _ = ppoll(&mut fds, Some(timeout.into()), None);
        if fds[1].any() == Some(true) {
            let _ = self.shared.bell.read();
        }
    }

    /// Queues what ingress has parked. False if there is more.
    fn receive(&mut self, now: Now) -> bool {
        let mut parked = Vec::new();
        let done =
            self.events.drain(BATCH, |head, bytes| parked.push((head, Packet::parse(bytes))));
        parked.into_iter().for_each(|(head, packet)| self.arrive(head, packet, now));
        done
    }

    fn arrive(&mut self, head: Parked, packet: Option<Packet>, now: Now) {
        let Some(entry) =
            self.shared.table.find(head.id).filter(|entry| entry.state() == State::Waiting)
        else {
            return;
        };
        let Some(packet) = packet else {
            // The client's retransmission will pass.
            return self.sweeper.missed(&entry, &mut self.gate, now);
        };
        let (lane, since) = (entry.lane(), now.instant - now.since(entry.record.since()));
        self.report.parked[lane as usize] += 1;
        self.parked_bytes += packet.payload_len();
        let waiter =
            Waiter { since, item: Copy { id: head.id, packet, interface: head.interface } };
        if self.parked_bytes > MOST_PARKED_BYTES {
            self.carry_out(waiter, Verdict::Overflow(FailOpen::TableFull), now);
        } else {
            self.gate.arrive(lane, waiter, now.instant);
        }
    }

    /// False if more verdicts are due.
    fn advance(&mut self, lane: Lane, now: Now) -> bool {
        self.shared.table.slots(lane).set_width(self.gate.width(lane, now.instant));
        for _ in 0..BATCH {
            let holders = self.shared.table.slots(lane).count().holders;
            let Some((waiter, verdict)) = self.gate.advance(lane, holders, now.instant) else {
                return true;
            };
            self.carry_out(waiter, verdict, now);
        }
        false
    }

    fn carry_out(&mut self, waiter: Waiter<Copy>, verdict: Verdict, now: Now) {
        let (Copy { id, packet, interface }, table) = (waiter.item, &self.shared.table);
        self.parked_bytes -= packet.payload_len();
        let state = if verdict == Verdict::Shed { State::Shed } else { State::Granted };
        // Its connection may have ended, or a retransmission may have passed.
        if !table.find(id).is_some_and(|entry| entry.end_wait(state, now.stamp)) {
            return;
        }
        if verdict != Verdict::Shed {
            self.report.sojourn.record(now.instant - waiter.since);
        }
        if let Verdict::Overflow(reason) = verdict {
            table.stats(0).failed_open(reason);
        }
        if self.replayer.replay(packet, interface, now.instant).is_err()
            && let Some(entry) = table.find(id)
        {
            self.sweeper.missed(&entry, &mut self.gate, now);
        }
    }

    /// Lets every waiter in. With the heartbeat stale, no more arrive.
    fn step_aside(&mut self, now: Now) {
        while !self.receive(now) {}
        let waiters: Vec<_> = self.gate.drain(now.instant).collect();
        for waiter in waiters {
            self.carry_out(waiter, Verdict::Overflow(FailOpen::StaleHeartbeat), now);
        }
    }
}

const _: () = assert!(3 * LONGEST_SLEEP.as_nanos() <= STALE_AFTER.0 as u128);
