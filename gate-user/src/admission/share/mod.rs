//! Shares the CPUs, or a full disk, among statements under overload: which are refused, and which are cancelled.
//!
//! Statements are counted under keys. Those of heavy keys share one small budget, which is enough
//! to keep the CPUs full, and are refused while it is used up. All others pass.

mod demand;
mod disk;
mod heavy;
mod onset;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use gate_common::statements::OLD_AFTER;

pub use self::disk::charge_disk;
use self::{
    demand::Demand,
    heavy::Candidate,
    onset::{Finding, Onset},
};
use super::Priority;

/// The budget is this many for each CPU, and one more. At three times capacity, one CPU then idles
/// for 2.5% of the time, and a statement takes three times as long as it would alone.
const BUDGET_PER_CPU: f64 = 2.0;
/// While statements are refused and the CPUs are less busy than this, heavy ones must be asleep.
const FULL: f64 = 0.92;
/// The budget then grows by this factor a tick, and otherwise shrinks back.
const WIDENING: f64 = 1.2;
const NARROWING: f64 = 0.93;
const MAX_WIDENING: f64 = 16.0;
/// A key that is less important than another heavy one gets this part of the budget.
const LESSER_SHARE: f64 = 0.3;
/// A saturated pool hides how much is asked of it. It is taken to be this many times capacity.
const HIDDEN_DEMAND: f64 = 1.3;
/// The weight of one tick in an average.
const SMOOTHING: f64 = 0.25;
/// With less demand than this part of capacity, nobody is heavy.
const OVERLOADED: f64 = 0.95;
/// Beside heavy keys, another must stand out for this many ticks. When refusals begin, the
/// backlog of the innocent comes in at once, and must not count against them.
const CONFIRM_TICKS: u32 = 6;
/// Up to this many budgets may well be gone in a moment. They are cancelled only if none has
/// finished for this long, and only at that age.
const FLOOD: f64 = 2.0;
const FLOW: Duration = Duration::from_millis(600);
const MIN_SURPLUS_AGE: Duration = Duration::from_millis(150);
/// A statement that costs less than this is seldom interrupted, so few are ever running at once.
/// It may wait for a CPU for so many times its cost, and no longer than that. The pool's
/// connections must turn over as fast as requests come, or the queue just moves to the application.
const SHORT: Duration = Duration::from_millis(8);
const WAIT_PER_COST: f64 = 1.25;
const MAX_WAIT: Duration = Duration::from_millis(4);
/// When no heavy statement has started for this long, one more may, to find out if there is a cure.
const TRIAL_AFTER: Duration = Duration::from_millis(400);
/// The probe stays for this long after its last work.
const LINGER: Duration = Duration::from_secs(1);
/// After an overload in which nothing was worth refusing, the probe rests for this long.
const REST: Duration = Duration::from_secs(10);

pub type KeyId = u64;

/// A statement in progress.
#[derive(Clone, Debug)]
pub struct Statement {
    pub pid: u32,
    /// None if it is exempt.
    pub key: Option<KeyId>,
    pub age: Duration,
    pub cpu: Duration,
    /// Its backend and parallel workers that want a CPU.
    pub tasks: u32,
    pub is_cancellable: bool,
    /// Its client has hung up.
    pub is_abandoned: bool,
}

/// A key, and its counts since the last tick.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub key: KeyId,
    pub priority: Priority,
    pub is_refusable: bool,
    pub is_catalog: bool,
    pub offered: u64,
    pub refused: u64,
    pub finished: u64,
    pub cpu: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Observation<'o> {
    pub elapsed: Duration,
    pub cpus: f64,
    /// The CPUs that the database used.
    pub used: f64,
    /// Its tasks that want a CPU now, and their mean number over the tick.
    pub runnable: u32,
    pub mean_runnable: f64,
    /// Those of the runnable tasks that have had a quantum in one statement.
    pub long: u32,
    pub statements: &'o [Statement],
    /// Empty unless the probe is attached.
    pub usage: &'o [Usage],
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Limit {
    /// A statement is refused while so many heavy ones run.
    pub running: u32,
    /// And if it has waited this long for a CPU, unless that is zero.
    pub max_wait: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub wants_probe: bool,
    /// Of the heavy keys.
    pub limits: HashMap<KeyId, Limit>,
    /// By PID.
    pub cancels: Vec<u32>,
}

#[derive(Default)]
pub struct Sharer {
    onset: Onset,
    demands: HashMap<KeyId, Demand>,
    /// Some while there is an overload.
    episode: Option<Episode>,
    /// What is left of the probe's stay, and of its rest.
    stay: Duration,
    rest: Duration,
}

#[derive(Default)]
struct Episode {
    /// For how many ticks in a row each key has been picked. Heavy ones have `CONFIRM_TICKS`.
    picked: HashMap<KeyId, u32>,
    has_had_heavy: bool,
    /// The part of the CPUs that neighbours use.
    taken: f64,
    /// A factor on the budget.
    widening: f64,
    since_start: Duration,
    /// What is left of the time in which heavy statements count as getting done.
    flow: Duration,
}

impl Sharer {
    pub fn tick(&mut self, seen: &Observation) -> Plan {
        let budget = (BUDGET_PER_CPU * seen.cpus).ceil() + 1.0;
        self.stay = self.stay.saturating_sub(seen.elapsed);
        self.rest = self.rest.saturating_sub(seen.elapsed);
        if f64::from(seen.long) > budget {
            self.rest = Duration::ZERO;
        }
        // On full CPUs, statements also queue for locks whose holders are waiting for a CPU.
        let is_held_up = |it: &&Statement| it.tasks == 0 && it.age < OLD_AFTER.duration();
        let held_up = seen.statements.iter().filter(is_held_up).count() as f64;
        let held_up = if seen.mean_runnable > FLOOD * budget { held_up } else { 0.0 };
        let finding = self.onset.update(f64::from(seen.runnable) + held_up, budget);
        // Clients that give up on a queue leave no doubt, and no time to lose.
        let is_futile = f64::from(seen.runnable) > FLOOD * budget
            && seen.statements.iter().any(|it| it.is_abandoned && it.tasks > 0);
        let finding =
            if is_futile && self.episode.is_none() { Finding::Overloaded } else { finding };
        let finding = if self.rest.is_zero() { finding } else { Finding::Calm };
        self.measure(seen, finding == Finding::Overloaded, budget);
        if self.episode.is_none() && finding >= Finding::Suspicious {
            self.stay = LINGER;
            if finding == Finding::Overloaded && !seen.usage.is_empty() {
                // From now on, the question is whether the pool stays saturated all the same.
                (self.episode, self.onset) = (Some(Episode::default()), Onset::default());
            }
        }
        let mut plan = self.share(seen, budget).unwrap_or_default();
        if !plan.limits.is_empty() {
            self.stay = LINGER;
        }
        if let Some(ended) = self.episode.take_if(|_| self.stay.is_zero()) {
            self.onset = Onset::default();
            self.rest = if ended.has_had_heavy { Duration::ZERO } else { REST };
        }
        plan.wants_probe = !self.stay.is_zero();
        plan
    }

    fn measure(&mut self, seen: &Observation, is_saturated: bool, budget: f64) {
        let mut running: HashMap<_, Vec<_>> = HashMap::new();
        for statement in seen.statements.iter().filter(|it| it.tasks > 0) {
            running.entry(statement.key).or_default().push(statement);
        }
        let all_tasks = seen.statements.iter().map(|it| it.tasks).sum::<u32>().max(1);
        let hidden = HIDDEN_DEMAND * seen.used / f64::from(all_tasks);
        let mut before = std::mem::take(&mut self.demands);
        for usage in seen.usage {
            let mut demand = before.remove(&usage.key).unwrap_or_default();
            let running = running.get(&Some(usage.key)).map_or(&[][..], Vec::as_slice);
            // A surplus that cannot be cancelled keeps its pool saturated until it has drained.
            let is_draining = running.len() as f64 > FLOOD * budget
                && self.episode.as_ref().is_some_and(|episode| episode.is_heavy(usage.key));
            let hidden = if is_saturated || is_draining { hidden } else { 0.0 };
            demand.update(usage, running, hidden, seen.elapsed);
            self.demands.insert(usage.key, demand);
        }
    }

    fn share(&mut self, seen: &Observation, budget: f64) -> Option<Plan> {
        let episode = self.episode.as_mut()?;
        let heavy = episode.find_heavy(seen, &self.demands, budget);
        let first = heavy.values().map(|it| it.priority).min()?;
        let priority = |it: &Statement| Some(heavy.get(&it.key?)?.priority);
        let mut running: Vec<_> =
            seen.statements.iter().filter(|it| it.tasks > 0 && priority(it).is_some()).collect();

        let tasks: u32 = running.iter().map(|it| it.tasks).sum();
        let is_wasteful = seen.used < FULL * seen.cpus
            && f64::from(tasks) < budget
            && heavy.values().any(|it| it.refused > 0);
        let factor = if is_wasteful { WIDENING } else { NARROWING };
        episode.widening = (episode.widening * factor).clamp(1.0, MAX_WIDENING);
        let parallelism = f64::from(tasks.max(1)) / running.len().max(1) as f64;
        let limit = (budget * episode.widening / parallelism).round().max(1.0);

        let is_flowing = heavy.values().any(|it| it.finished > 0);
        episode.flow = if is_flowing { FLOW } else { episode.flow.saturating_sub(seen.elapsed) };
        running.sort_by_key(|it| (it.is_cancellable, priority(it), Reverse(it.age)));
        let is_flooded = running.len() as f64 > FLOOD * limit;
        let surplus = running.iter().skip(limit as usize);
        let doomed: Vec<_> = surplus
            .filter(|it| it.is_cancellable)
            .filter(|it| is_flooded || episode.flow.is_zero() && it.age >= MIN_SURPLUS_AGE)
            .collect();
        for key in doomed.iter().filter(|it| it.age >= MIN_SURPLUS_AGE).filter_map(|it| it.key) {
            self.demands.entry(key).and_modify(Demand::blame);
        }

        // A trial's place stays open for as long as statements finish in it.
        let has_started = heavy.values().any(|it| it.offered > it.refused);
        let is_stalled = running.iter().filter(|it| it.age >= TRIAL_AFTER).count() as f64 >= limit;
        episode.since_start += seen.elapsed;
        if !is_stalled || has_started && !is_flowing || !doomed.is_empty() {
            episode.since_start = Duration::ZERO;
        }
        let trial = f64::from(episode.since_start >= TRIAL_AFTER - MIN_SURPLUS_AGE);
        let limit_of = |usage: &Usage| {
            let is_first = usage.priority == first;
            let running = if is_first { limit + trial } else { (limit * LESSER_SHARE).ceil() };
            let short = self.demands[&usage.key].cost().filter(|&cost| cost < SHORT);
            let wait = short.map(|cost| cost.mul_f64(WAIT_PER_COST).min(MAX_WAIT));
            Limit {
                running: running as u32,
                max_wait: wait.unwrap_or_default().mul_f64(episode.widening),
            }
        };
        Some(Plan {
            wants_probe: true,
            limits: heavy.iter().map(|(&key, usage)| (key, limit_of(usage))).collect(),
            cancels: doomed.iter().map(|it| it.pid).collect(),
        })
    }
}

impl Episode {
    fn is_heavy(&self, key: KeyId) -> bool {
        self.picked.get(&key).is_some_and(|&ticks| ticks >= CONFIRM_TICKS)
    }

    fn find_heavy<'o>(
        &mut self,
        seen: &Observation<'o>,
        demands: &HashMap<KeyId, Demand>,
        budget: f64,
    ) -> BTreeMap<KeyId, &'o Usage> {
        let runnable = f64::from(seen.runnable);
        // What a database with a queue does not use, a neighbour has taken.
        let has_queue = runnable.min(seen.mean_runnable) >= budget - 1.0;
        let taken = if has_queue { (1.0 - seen.used / seen.cpus).max(0.0) } else { 0.0 };
        self.taken += SMOOTHING * (taken - self.taken);
        let capacity = (1.0 - self.taken) * seen.cpus;
        let candidates = Vec::from_iter(seen.usage.iter().map(|usage| {
            let (key, demand) = (usage.key, &demands[&usage.key]);
            Candidate {
                key,
                priority: usage.priority,
                cpus: demand.cpus(),
                is_refusable: demand.is_worth_refusing(usage),
                is_heavy: self.is_heavy(key),
            }
        }));

        let has_heavy = candidates.iter().any(|it| it.is_heavy);
        let is_overloaded = candidates.iter().map(|it| it.cpus).sum::<f64>()
            > OVERLOADED * capacity
            && (has_heavy || runnable > budget);
        let picked = if is_overloaded { heavy::pick(candidates, capacity) } else { Vec::new() };
        let ticks = |key| {
            let is_plain = !has_heavy || demands[&key].is_stuck();
            if is_plain { CONFIRM_TICKS } else { self.picked.get(&key).unwrap_or(&0) + 1 }
        };
        self.picked = picked.into_iter().map(|key| (key, ticks(key))).collect();
        let heavy = seen.usage.iter().filter(|it| self.is_heavy(it.key));
        let heavy: BTreeMap<_, _> = heavy.map(|usage| (usage.key, usage)).collect();
        self.has_had_heavy |= !heavy.is_empty();
        heavy
    }
}

/// Which of a throttle's statements to cancel, so that `limit` are left: the youngest.
pub fn beyond_throttle(mut running: Vec<&Statement>, limit: u32) -> Vec<&Statement> {
    running.sort_by_key(|it| (it.is_cancellable, Reverse(it.age)));
    running.into_iter().skip(limit as usize).filter(|it| it.is_cancellable).collect()
}
