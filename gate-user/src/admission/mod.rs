//! Who waits, who is let in and who is shed. Facts in, decisions out: no I/O, no clock, no unsafe.
#![forbid(unsafe_code)]

mod breaker;
mod codel;
mod lease;
mod limit;
mod load;
mod overload;
mod pacer;
mod queue;
#[cfg(test)]
mod tests;

use std::{
    num::NonZeroU32,
    time::{Duration, Instant},
};

use gate_common::{
    slots::{Lane, Slots},
    stats::FailOpen,
};

use self::{
    breaker::Breaker,
    codel::Codel,
    lease::Leases,
    limit::{Controller, Demand},
    overload::Overload,
    pacer::Pacer,
    queue::Queue,
};
pub use self::{
    breaker::Harm,
    lease::{Finished, Holder, Lapse},
    load::{Load, Pressure},
    overload::Arrivals,
    queue::Waiter,
};

/// How often the gate wants an [`Observation`].
pub const TICK: Duration = Duration::from_millis(100);
/// The sojourn that CoDel holds, once overloaded.
const TARGET: Duration = Duration::from_millis(20);
/// Until there is an overload, making newcomers wait gains nothing: the same work is done either
/// way, and nobody knows which of them are short. So their lane is this wide per CPU.
const UNHURRIED_NEWCOMERS_PER_CPU: f64 = 16.0;
/// A database that leaves new connections unanswered for this long is not spoken for.
const LONGEST_SILENCE: Duration = Duration::from_secs(1);
const MISSES_TO_TRIP: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Limit {
    #[default]
    Auto,
    Fixed(NonZeroU32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Grant,
    /// Let it in, although no slot is free.
    Overflow(FailOpen),
    Shed,
}

/// What happened during one tick.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub load: Load,
    pub arrivals: Arrivals,
    pub finished: [Finished; Lane::COUNT],
    pub holders: [u32; Lane::COUNT],
    /// Newcomers that work on past their lease.
    pub lapsed_newcomers: u32,
    /// How long the database has left every new connection unanswered.
    pub silence: Duration,
}

impl Observation {
    /// The newcomers that the database works for.
    fn newcomers(&self) -> u32 {
        self.holders[Lane::Newcomers as usize] + self.lapsed_newcomers
    }
}

/// One gate's waiters, each carrying a `T`, and everything that decides their fate.
#[derive(Debug)]
pub struct Gate<T> {
    limit: Limit,
    queues: [Queue<T>; Lane::COUNT],
    load: Load,
    controller: Controller,
    /// Runnable tasks that newcomers, and that requests, must share the CPUs with, and that hold
    /// no slot. A lane is widened by as many, or they would starve it.
    rivals_of_newcomers: f64,
    rivals_of_requests: f64,
    leases: Leases,
    overload: Overload,
    codel: Codel,
    pacer: Pacer,
    database_silent: bool,
    /// Missed replays, of which older ones fade.
    misses: f64,
    replays: Breaker,
}

impl<T> Gate<T> {
    pub fn new(limit: Limit, cpus: f64, now: Instant) -> Self {
        Self {
            limit,
            queues: std::array::from_fn(|_| Queue::new(now)),
            load: Load::idle(cpus),
            controller: Controller::new(cpus),
            rivals_of_newcomers: 0.0,
            rivals_of_requests: 0.0,
            leases: Leases::default(),
            overload: Overload::default(),
            codel: Codel::new(TARGET, now),
            pacer: Pacer::default(),
            database_silent: false,
            misses: 0.0,
            replays: Breaker::default(),
        }
    }

    pub fn limit(&self) -> u32 {
        match self.limit {
            Limit::Auto => self.controller.limit(),
            Limit::Fixed(limit) => limit.get(),
        }
    }

    /// How many may hold a slot in a lane.
    pub fn width(&self, lane: Lane, now: Instant) -> u32 {
        let open = match lane {
            Lane::Newcomers => self.replays.open_for(now).is_some() || self.database_silent,
            _ => !self.is_parking_requests(now),
        };
        let beside = |rivals: f64| self.limit() + (rivals - self.load.cpus).max(0.0) as u32;
        match (self.limit, lane) {
            _ if open => Slots::OPEN,
            (Limit::Fixed(limit), _) => limit.get(),
            (_, Lane::Newcomers) if self.is_overloaded() => beside(self.rivals_of_newcomers),
            (_, Lane::Newcomers) => beside(self.rivals_of_newcomers)
                .max((UNHURRIED_NEWCOMERS_PER_CPU * self.load.cpus.max(1.0)) as u32),
            _ => beside(self.rivals_of_requests),
        }
    }

    pub fn load(&self) -> &Load {
        &self.load
    }

    pub fn is_overloaded(&self) -> bool {
        self.overload.is_on()
    }

    pub fn is_database_silent(&self) -> bool {
        self.database_silent
    }

    /// A fixed limit is for a database whose congestion the scheduler does not show.
    pub fn is_parking_requests(&self, now: Instant) -> bool {
        self.replays.open_for(now).is_none()
            && (self.limit != Limit::Auto || self.pacer.is_parking())
    }

    pub fn breaker(&self, now: Instant) -> Option<Harm> {
        self.replays.open_for(now).or(self.pacer.breaker(now))
    }

    /// CoDel's count, and its time between drops.
    pub fn drop_pace(&self) -> (u32, Duration) {
        (self.codel.count(), self.codel.pace())
    }

    pub fn has_waiters(&self) -> bool {
        self.queues.iter().any(|queue| queue.len() > 0)
    }

    pub fn arrive(&mut self, lane: Lane, waiter: Waiter<T>, now: Instant) {
        // Steps that came due while the line was short must not be spent on this waiter.
        if lane == Lane::Newcomers && self.newcomers().len() <= codel::RESERVE {
            self.codel.rest(waiter.since);
        }
        self.queues[lane as usize].push(waiter, now);
    }

    /// The next waiter to leave a lane, if any does now. Call it until it gives none, each time
    /// with the holders that there are by then: so each free slot makes exactly one grant.
    /// While anybody waits, it must also be called every few milliseconds.
    pub fn advance(
        &mut self,
        lane: Lane,
        holders: u32,
        now: Instant,
    ) -> Option<(Waiter<T>, Verdict)> {
        let slot_is_free = holders < self.width(lane, now);
        let Some(oldest) = self.queues[lane as usize].oldest() else {
            if lane == Lane::Newcomers {
                self.overload.end_if_over(slot_is_free, now);
            }
            return None;
        };
        let overdue = now >= oldest + lane.longest_wait().duration();
        let verdict = match lane {
            Lane::Newcomers if self.database_silent => Verdict::Overflow(FailOpen::DatabaseSilent),
            _ if slot_is_free => Verdict::Grant,
            Lane::Newcomers if self.may_shed(now) && (overdue || self.codel_drops(now)) => {
                self.overload.dropping(now);
                Verdict::Shed
            }
            _ if overdue => Verdict::Overflow(FailOpen::LongestWait),
            _ => return None,
        };
        Some((self.queues[lane as usize].pop(now)?, verdict))
    }

    /// Empties the queues, for a gate that steps aside.
    pub fn drain(&mut self, now: Instant) -> impl Iterator<Item = Waiter<T>> {
        self.overload.end();
        self.queues.iter_mut().flat_map(move |queue| std::iter::from_fn(move || queue.pop(now)))
    }

    pub fn judge(&self, holder: Holder, is_asleep: impl FnOnce() -> bool) -> Option<Lapse> {
        self.leases.judge(holder, self.is_overloaded(), is_asleep)
    }

    pub fn replay_missed(&mut self, now: Instant) {
        self.misses += 1.0;
        if self.misses > MISSES_TO_TRIP - 0.5 {
            self.replays.trip(Harm::ReplaysMissing, now);
            self.overload.end();
        }
    }

    pub fn observe(&mut self, seen: &Observation, now: Instant) {
        // A lane is in use when it has a waiter for a quarter of the time, or the like.
        let waiting =
            self.queues.each_mut().map(|queue| queue.take_waited(now) >= seen.load.elapsed / 4);
        let over_limit =
            Lane::ALL.iter().any(|&lane| seen.holders[lane as usize] > self.width(lane, now));
        self.load = seen.load;
        self.database_silent = seen.silence >= LONGEST_SILENCE;
        self.misses *= 0.99;
        self.leases.update(&seen.finished, seen.load.stretch());
        self.count_rivals(seen, now);
        if self.limit == Limit::Auto {
            self.controller
                .update(&seen.load, Demand { waiting: waiting.contains(&true), over_limit });
            let requests = Lane::REQUESTS.map(|lane| lane as usize);
            let cpu = requests.iter().map(|&lane| seen.finished[lane].cpu).sum();
            self.pacer.update(&seen.load, requests.iter().any(|&lane| waiting[lane]), cpu, now);
        }
        self.watch_for_overload(seen, now);
    }

    fn newcomers(&self) -> &Queue<T> {
        &self.queues[Lane::Newcomers as usize]
    }

    fn may_shed(&self, now: Instant) -> bool {
        let has_room = self.limit == Limit::Auto && self.load.pressure() == Pressure::Room;
        !has_room && !self.database_silent && self.replays.open_for(now).is_none()
    }

    fn codel_drops(&mut self, now: Instant) -> bool {
        self.is_overloaded() && self.codel.should_drop(self.newcomers().backlog(), now)
    }

    fn count_rivals(&mut self, seen: &Observation, now: Instant) {
        let paced: u32 = Lane::REQUESTS.iter().map(|&lane| seen.holders[lane as usize]).sum();
        // Lapsed newcomers are no rivals of their own lane, or each lapse would widen it further.
        let limited = seen.newcomers() + if self.is_parking_requests(now) { paced } else { 0 };
        let follow = |rivals: &mut f64, others: u32| {
            *rivals += ((seen.load.runnable() - f64::from(others)).max(0.0) - *rivals) / 3.0;
        };
        follow(&mut self.rivals_of_requests, paced);
        follow(&mut self.rivals_of_newcomers, limited);
    }

    fn watch_for_overload(&mut self, seen: &Observation, now: Instant) {
        self.overload.record(seen.arrivals, seen.newcomers());
        self.overload.end_if_over(false, now);
        if !self.may_shed(now) {
            self.overload.end();
        }
        if self.is_overloaded() {
            return;
        }
        self.codel.rest(now);
        let backlog = self.newcomers().backlog();
        if let Some(excess) = backlog.oldest.and_then(|oldest| self.overload.evidence(now - oldest))
            && self.may_shed(now)
        {
            self.overload.dropping(now);
            self.codel.jump(excess, backlog.len, now);
        }
    }
}
