//! Decides the CPU weight of statements that yield: long ones to short, and less important ones to
//! more important. Each tier weighs, together, no more than the one before it, so that none runs at
//! under about half of the speed that it would have had.

use std::collections::BTreeMap;

use super::{policy::Priority, signal::Load};

/// A tier counts for at least this many tasks. Those behind it keep a share even at the instant
/// when one of its statements runs, and they may hold a lock that it needs.
const MIN_TASKS: f64 = 0.15;
/// The least that the scheduler allows: nice 19 against 0.
const MIN_WEIGHT: f64 = 15.0 / 1024.0;
/// The weight of one tick in a tier's number of tasks.
const SMOOTHING: f64 = 0.3;
/// Ticks for which a tier is expected back, and for which congestion is.
const MEMORY: u32 = 100;
const CONGESTION_MEMORY: u32 = 10;
/// Nobody yields while greedy neighbours have had more than this share of the CPUs, over some two
/// seconds. They would take whatever the database gave up.
const MAX_NEIGHBOURS: f64 = 0.05;
const NEIGHBOUR_SMOOTHING: f64 = 0.05;

/// The order in which statements yield: each to all that are less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tier {
    pub priority: Priority,
    pub long: bool,
}

impl Tier {
    /// For a statement whose client has gone.
    pub const LAST: Self = Self { priority: Priority::LEAST, long: true };
}

/// The runnable tasks of one priority.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The mean number, over the tick, of those whose statements ended short.
    pub short: f64,
    /// At its end: those within their quantum, whether they will end so or not, and those past it.
    pub fresh: f64,
    pub long: f64,
    /// The CPUs that went to statements that ended short, and to the rest.
    pub short_cpus: f64,
    pub other_cpus: f64,
}

/// Who wanted the CPUs during a tick.
#[derive(Clone, Debug, Default)]
pub struct Contenders {
    pub priorities: BTreeMap<Priority, Demand>,
    /// The server's own processes, which never yield.
    pub own: f64,
    /// The CPUs that were taken by outsiders who wanted more, where weights count against them.
    pub neighbours: f64,
}

/// Shares of a task's usual weight. It is empty while nobody is to yield.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights(BTreeMap<Tier, f64>);

impl Weights {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A tier that is new since the last tick has the weight of the one before it.
    pub fn of(&self, tier: Tier) -> f64 {
        self.0.range(..=tier).next_back().map_or(1.0, |(_, &weight)| weight)
    }
}

#[derive(Debug, Default)]
pub struct Yielding {
    priorities: BTreeMap<Priority, Recent>,
    own: f64,
    neighbours: f64,
    congested_for: u32,
}

#[derive(Debug, Default)]
struct Recent {
    mean: Demand,
    long_now: f64,
    /// The ticks for which its statements, and short ones among them, are still expected.
    expected_for: u32,
    short_expected_for: u32,
}

impl Recent {
    fn update(&mut self, seen: Option<&Demand>) {
        let now = seen.copied().unwrap_or_default();
        let smooth = |mean: &mut f64, now: f64| *mean += (now - *mean) * SMOOTHING;
        smooth(&mut self.mean.short, now.short);
        smooth(&mut self.mean.fresh, now.fresh);
        smooth(&mut self.mean.long, now.long);
        smooth(&mut self.mean.short_cpus, now.short_cpus);
        smooth(&mut self.mean.other_cpus, now.other_cpus);
        let renew = |ticks: u32, is_seen| if is_seen { MEMORY } else { ticks.saturating_sub(1) };
        self.expected_for = renew(self.expected_for, seen.is_some());
        self.short_expected_for = renew(self.short_expected_for, now.short > 0.0);
        self.long_now = now.long;
    }

    fn fresh(&self) -> f64 {
        self.mean.fresh.max(self.mean.short)
    }

    /// How many tasks the long statements must hold their own against.
    fn rivals(&self) -> f64 {
        let Demand { short, short_cpus, other_cpus, .. } = self.mean;
        // Short ones that leave most of the CPU time to others cannot starve them, however many wait.
        let appetite = (short_cpus / other_cpus.max(f64::EPSILON)).min(1.0);
        // The rest will turn long too. Letting them overtake would only make the slowest later.
        short * appetite + (self.fresh() - short)
    }
}

impl Yielding {
    /// While `newcomers_wait`, there is no end to the short work, and whatever long statements gave
    /// up would go to logins. Their pools would fill, and hold up the short ones in them too.
    pub fn update(&mut self, seen: &Contenders, load: &Load, newcomers_wait: bool) -> Weights {
        seen.priorities.keys().for_each(|&it| _ = self.priorities.entry(it).or_default());
        self.priorities.retain(|priority, recent| {
            recent.update(seen.priorities.get(priority));
            recent.short_expected_for *= u32::from(!newcomers_wait);
            recent.expected_for > 0
        });
        self.own += (seen.own - self.own) * SMOOTHING;
        self.neighbours += (seen.neighbours / load.cpus - self.neighbours) * NEIGHBOUR_SMOOTHING;
        let is_congested = load.runnable() > load.cpus;
        self.congested_for =
            if is_congested { CONGESTION_MEMORY } else { self.congested_for.saturating_sub(1) };

        let greedy = self.neighbours.max(seen.neighbours / load.cpus / 2.0) > MAX_NEIGHBOURS;
        let somebody_gains = self.priorities.len() > 1
            || self.priorities.values().any(|recent| recent.short_expected_for > 0);
        if self.congested_for > 0 && somebody_gains && !greedy {
            self.weigh()
        } else {
            Weights::default()
        }
    }

    fn weigh(&self) -> Weights {
        let mut behind: f64 = self.priorities.values().map(|it| it.fresh() + it.long_now).sum();
        let (mut weights, mut ceiling) = (BTreeMap::new(), 1.0_f64);
        // What all of a priority's tasks may weigh: as much as those before them, and the server's own.
        let (mut budget, mut own) = (f64::INFINITY, self.own);
        for (&priority, recent) in &self.priorities {
            let (fresh, long) = (recent.fresh(), recent.long_now.max(1.0));
            behind -= fresh + recent.long_now;
            let of_short = ceiling.min(budget / fresh.max(MIN_TASKS));
            let for_long = if recent.short_expected_for > 0 {
                (of_short * recent.rivals() + own).max(of_short * MIN_TASKS)
            } else {
                budget
            };
            // Less important tasks can be lowered only so far, and must not end up ahead.
            let of_long = of_short.min(for_long.max(behind * MIN_WEIGHT) / long);
            weights.extend(
                [(false, of_short), (true, of_long)]
                    .map(|(long, it)| (Tier { priority, long }, it)),
            );
            budget = (of_short * fresh + of_long * recent.mean.long + own).max(of_long * MIN_TASKS);
            (ceiling, own) = (of_long, 0.0);
        }
        Weights(weights)
    }
}
