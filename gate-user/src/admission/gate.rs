//! One gate: its queues, and the laws that decide their waiters' fate.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use gate_common::{
    slots::{Lane, Slots},
    stats::FailOpen,
    table::{Pacing, Stance},
};

use super::{
    Bucket, Harm, Holder, Lapse, Load, Mode, Observation, Plan, Policy, Queue, Sleep, State, Wait,
    Waiter, Weights,
    breaker::Breaker,
    codel::{Codel, RESERVE},
    elastic,
    lease::Leases,
    limit::{Aim, Bystanders, LOOSE, Law, Usage},
    overload::Overload,
    rejecting::Rejecting,
    signal::Threads,
    trial::{Trial, Work},
    yielding::Yielding,
};

/// A database that leaves new connections unanswered for this long is not spoken for.
const MAX_SILENCE: Duration = Duration::from_secs(1);
/// A refusal says that the database lives, so it must have greeted somebody this lately. Slots that
/// turn over slowly add their lease.
const ALIVE_FOR: Duration = Duration::from_secs(2);
/// A lane is waited for if it had a waiter for this share of a tick.
const WAITED_FOR: f64 = 0.25;
/// In a surge, one grant in this many goes to the oldest, to see whether it is still there.
const PROBE_EVERY: u64 = 8;

/// A spaced grant may be this late without delaying the next, since they are made in rounds.
const LATE_GRANT: Duration = Duration::from_millis(20);

const OVERDUE: Verdict = Verdict::Overflow(FailOpen::LongestWait);
const UNSPOKEN_FOR: Verdict = Verdict::Overflow(FailOpen::DatabaseSilent);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Grant,
    /// Let it in, although no slot is free.
    Overflow(FailOpen),
    Shed,
}

/// One gate's waiters, each carrying a `T`.
#[derive(Debug)]
pub struct Gate<T> {
    policy: Policy,
    plan: Plan,
    line: Line<T>,
    threads: Threads,
    law: Law,
    bystanders: Bystanders,
    overload: Overload,
    codel: Codel,
    rejecting: Rejecting,
    leases: Leases,
    trial: Trial,
    yielding: Yielding,
    bucket: Bucket,
    breaker: Breaker,
}

/// Who waits, and what the last tick found out about them.
#[derive(Debug)]
struct Line<T> {
    queues: [Queue<T>; Lane::COUNT],
    /// New connections that will not wait, until the next call of `advance`.
    impatient: VecDeque<Waiter<T>>,
    grants: u64,
    next_grant: Instant,
    turned_away: bool,
    some_left: bool,
    seen_alive: bool,
    cancels_work: bool,
}

impl<T> Gate<T> {
    pub fn new(policy: Policy, cpus: f64, now: Instant) -> Self {
        let mut gate = Self {
            policy,
            plan: Plan::open(cpus),
            line: Line {
                queues: std::array::from_fn(|_| Queue::new(now)),
                impatient: VecDeque::new(),
                grants: 0,
                next_grant: now,
                turned_away: false,
                some_left: false,
                seen_alive: false,
                cancels_work: true,
            },
            threads: Threads::default(),
            law: Law::new(cpus),
            bystanders: Bystanders::default(),
            overload: Overload::default(),
            codel: Codel::new(&policy, now),
            rejecting: Rejecting::default(),
            leases: Leases::default(),
            trial: Trial::default(),
            yielding: Yielding::default(),
            bucket: elastic::bucket(cpus, now),
            breaker: Breaker::default(),
        };
        gate.set_policy(policy, now);
        gate
    }

    pub fn set_policy(&mut self, policy: Policy, now: Instant) -> &Plan {
        self.policy = policy;
        self.codel.retune(&policy);
        self.replan(now)
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn queue(&self, lane: Lane) -> &Queue<T> {
        &self.line.queues[lane as usize]
    }

    pub fn tick(&mut self, seen: &Observation, now: Instant) -> &Plan {
        let load = self.threads.review(seen.load);
        let [mut newcomers_wait, requests_wait, _] = (self.line.queues.each_mut())
            .map(|queue| queue.tick(load.elapsed, now) >= load.elapsed.mul_f64(WAITED_FOR));
        newcomers_wait |= std::mem::take(&mut self.line.turned_away);
        // All that a single thread has let in queues for it, and it accepts nothing meanwhile.
        let works_alone = load.single_threaded && load.is_full();
        let queued = if works_alone { seen.arrivals.in_service.into() } else { 0.0 };

        self.plan.load = load;
        self.plan.database_silent = seen.silence >= MAX_SILENCE && !works_alone;
        self.plan.weights = self.yielding.update(&seen.contenders, &load, newcomers_wait);
        self.line.seen_alive = seen.since_greeting < ALIVE_FOR + self.leases.lease(Lane::Newcomers);
        (self.line.some_left, self.line.cancels_work) = (seen.arrivals.left > 0, seen.cancels_work);
        self.breaker.watch_handshakes(seen.handshakes, newcomers_wait, load.cpus);
        self.breaker.watch_replays(seen.replays, now);
        self.bucket.set_rate(seen.elastic_share * load.cpus);
        // Under a fixed limit the trial and the law rest, since nothing would come of their steps.
        let is_auto = self.policy.limit.fixed().is_none();
        let (statements, blocked) = (seen.statements, if is_auto { seen.blocked } else { 0 });
        self.trial.update(Work { statements, blocked, waiting: requests_wait && is_auto }, &load);
        let bottleneck = seen.disk.unwrap_or(load);
        self.review_overload(seen, &bottleneck, now);
        let stretch = bottleneck.stretch().max(queued);
        self.leases.update(&seen.lanes, stretch, bottleneck.cpus, self.overload.state());

        let [newcomers, requests, _] = seen.lanes;
        let usage = Usage {
            cpus: bottleneck.cpus,
            runnable: bottleneck.runnable().max(queued),
            holders: newcomers.holders + requests.holders,
            lapsed: seen.arrivals.in_service.saturating_sub(newcomers.holders),
            turnover: newcomers.finished + newcomers.lapses + requests.finished + requests.lapses,
            finished: newcomers.finished + requests.finished,
            held: newcomers.held + requests.held,
            waiting: (newcomers_wait || requests_wait) && is_auto,
            over_limit: (self.plan.widths.iter().zip([newcomers, requests]))
                .any(|(&width, lane)| lane.holders.saturating_sub(width) > 1),
        };
        self.bystanders.update(&usage);
        let aim = match self.overload.state() {
            State::Overload => Aim::Tight,
            State::Surge if self.line_is_long() && !self.bystanders.crowd(&usage) => Aim::Tight,
            State::Surge => Aim::Wary,
            _ if self.trial.is_parking() && self.policy.mode == Mode::Enforce => Aim::Convoy,
            _ => Aim::Loose,
        };
        self.law.update(usage, aim);
        self.replan(now)
    }

    fn review_overload(&mut self, seen: &Observation, load: &Load, now: Instant) {
        let is_futile = self.overload.update(seen.arrivals, load, self.policy.limit.fixed());
        if seen.arrivals.rejected > 0 && self.plan.state == State::Overload {
            self.overload.dropping(now);
        }
        self.overload.end_if_over(seen.lanes[0].holders < self.plan.limit, now);
        if !self.may_shed(now) {
            self.overload.end();
        } else if is_futile {
            let waiters = self.queue(Lane::Newcomers).len();
            if self.codel.jump(self.overload.excess_rate(), waiters, now)
                || !self.plan.is_enforcing()
            {
                self.overload.dropping(now);
            }
        }
        let state = self.overload.state();
        self.codel.review(state == State::Overload, now);
        let queue = &mut self.line.queues[Lane::Newcomers as usize];
        if state != State::Calm || queue.len() > RESERVE {
            queue.rank(now);
        }
        let beyond_budget = self.rejecting.update(&seen.arrivals, &self.plan.load);
        self.plan.rejects = match &seen.spared {
            Some(spared) if state == State::Overload => queue.reject(beyond_budget, spared),
            _ => queue.reject(0.0, &[]),
        };
    }

    fn replan(&mut self, now: Instant) -> &Plan {
        let (state, breaker) = (self.overload.state(), self.breaker.harm(now));
        let (enforcing, fixed) = (self.policy.mode == Mode::Enforce, self.policy.limit.fixed());
        let limit = fixed.unwrap_or(self.law.limit());
        let parks_requests = self.line.cancels_work && breaker != Some(Harm::ReplaysMissing);
        let pacing = match fixed {
            Some(_) if parks_requests => Pacing::All,
            None if parks_requests && enforcing && self.trial.is_parking() => Pacing::Transactions,
            _ => Pacing::Off,
        };
        let unless = |open: bool, width| if open { Slots::OPEN } else { width };
        let widths = [
            unless(self.steps_aside(now), fixed.unwrap_or(self.law.limit_for_newcomers())),
            unless(pacing == Pacing::Off, limit),
            // Each request must come by the daemon, so that the one before it has been charged.
            unless(!parks_requests, if enforcing { 0 } else { self.bucket.width() }),
        ];
        let stance = match (enforcing, state == State::Overload) {
            (true, false) => Stance::Enforcing,
            (true, true) => Stance::Shedding,
            (false, false) => Stance::Observing,
            (false, true) => Stance::ObservingOverload,
        };
        let plan = &mut self.plan;
        (plan.state, plan.stance, plan.breaker) = (state, stance, breaker);
        (plan.limit, plan.widths, plan.pacing) = (limit, widths, pacing);
        plan.drop_pace = (self.codel.count(), self.codel.pace());
        if !enforcing {
            (plan.weights, plan.rejects) = (Weights::default(), Vec::new());
        }
        plan
    }

    /// Whether new connections are let in unasked.
    fn steps_aside(&self, now: Instant) -> bool {
        self.breaker.harm(now).is_some() || self.plan.database_silent
    }

    /// A shorter one is a crowd that calm would have let in, such as a pool that opens.
    fn line_is_long(&self) -> bool {
        self.queue(Lane::Newcomers).len() as f64 > LOOSE * self.plan.load.cpus.max(1.0)
    }

    fn may_shed(&self, now: Instant) -> bool {
        self.line.seen_alive && !self.steps_aside(now)
    }

    /// Gives the number of waiters that were in its valve already.
    pub fn arrive(&mut self, lane: Lane, waiter: Waiter<T>, now: Instant) -> usize {
        let queue = &mut self.line.queues[lane as usize];
        if lane == Lane::Newcomers {
            if waiter.valve.wait == Wait::Nowait {
                self.line.impatient.push_back(waiter);
                return 0;
            }
            self.codel.before_arrival(queue.backlog(), waiter.since);
        }
        queue.push(waiter, now)
    }

    /// Notes that a new connection which could not wait has been shed.
    pub fn turned_away(&mut self, now: Instant) {
        self.line.turned_away = true;
        self.overload.dropping(now);
    }

    /// Tells of the CPU time that elastic requests have used since the last call.
    pub fn charge_elastic(&mut self, cpu: Duration, now: Instant) {
        self.bucket.charge(cpu, now);
    }

    pub fn judge(&self, holder: Holder, sleep: impl FnOnce() -> Option<Sleep>) -> Option<Lapse> {
        self.leases.judge(holder, self.policy.limit.fixed().is_some(), sleep)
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
        let width = self.plan.widths[lane as usize];
        let by_bucket = lane == Lane::Elastic && width != Slots::OPEN;
        let slot_is_free = holders < if by_bucket { self.bucket.width() } else { width };
        if lane == Lane::Newcomers {
            return self.advance_newcomers(slot_is_free, now);
        }
        let queue = &mut self.line.queues[lane as usize];
        // The overdue go first, or a stream of more important requests would starve them.
        if is_overdue(lane, queue.oldest()?.0, now) {
            Some((queue.pop_oldest(now)?, if slot_is_free { Verdict::Grant } else { OVERDUE }))
        } else {
            Some((slot_is_free.then(|| queue.pop_next(false, now))??, Verdict::Grant))
        }
    }

    fn advance_newcomers(
        &mut self,
        slot_is_free: bool,
        now: Instant,
    ) -> Option<(Waiter<T>, Verdict)> {
        let grant = if self.plan.database_silent { UNSPOKEN_FOR } else { Verdict::Grant };
        if slot_is_free && let Some(waiter) = self.pick_newcomer(now) {
            return Some((waiter, grant));
        }
        if let Some(waiter) = self.line.impatient.pop_front() {
            let refusal = if self.line.seen_alive { Verdict::Shed } else { UNSPOKEN_FOR };
            return Some((waiter, if slot_is_free { grant } else { refusal }));
        }
        let may_shed = self.may_shed(now);
        let queue = &mut self.line.queues[Lane::Newcomers as usize];
        let (since, valve) = queue.oldest()?;
        let victim = if !is_overdue(Lane::Newcomers, since, now) {
            let drops = may_shed && self.codel.should_drop(queue.backlog(), now);
            drops.then(|| queue.pop_victim(now))??
        } else if may_shed && valve.wait != Wait::Patient {
            queue.pop_oldest(now)?
        } else {
            return Some((queue.pop_oldest(now)?, OVERDUE));
        };
        self.overload.dropping(now);
        Some((victim, Verdict::Shed))
    }

    fn pick_newcomer(&mut self, now: Instant) -> Option<Waiter<T>> {
        let is_long = self.line_is_long();
        let is_spaced = self.plan.stance == Stance::Shedding && self.policy.limit.fixed().is_none();
        let Line { queues: [queue, ..], grants, next_grant, some_left, .. } = &mut self.line;
        if queue.is_empty() || (is_spaced && now < *next_grant) {
            return None;
        }
        *next_grant = (*next_grant).clamp(now - LATE_GRANT, now) + self.law.spacing();
        *grants += 1;
        let newest_first = match self.plan.state {
            State::Calm => false,
            State::Surge => is_long && !*some_left && *grants % PROBE_EVERY != 0,
            State::Overload => self.codel.turns_over(queue.backlog(), now),
        };
        queue.pop_next(newest_first && self.policy.newest_first, now)
    }

    /// Forgets the waiters that have gone.
    pub fn retain(&mut self, mut is_there: impl FnMut(&T) -> bool, now: Instant) {
        self.line.queues.iter_mut().for_each(|queue| queue.retain(&mut is_there, now));
    }

    /// Empties the queues, for a gate that steps aside.
    pub fn drain(&mut self, now: Instant) -> impl Iterator<Item = Waiter<T>> {
        let queues = self.line.queues.iter_mut();
        let queued = queues.flat_map(move |it| std::iter::from_fn(move || it.pop_oldest(now)));
        queued.chain(self.line.impatient.drain(..))
    }
}

fn is_overdue(lane: Lane, since: Instant, now: Instant) -> bool {
    now >= since + lane.longest_wait().duration()
}
