//! Decides the CPU weight of statements that yield: long ones to short, and less important ones to
//! more important. Each tier weighs, together, no more than the one before it, so that none runs at
//! under about half of the speed that it would have had.

use std::collections::BTreeMap;

use super::{policy::Priority, signal::Load};

/// A tier counts for at least this many tasks. Those behind it keep a share even at the instant
/// when one of its statements runs, and they may hold a lock that it needs.
const MIN_TASKS: f64 = 0.15;
/// The weight of one tick in a tier's number of tasks.
const SMOOTHING: f64 = 0.3;
/// Ticks for which a tier is expected back, and for which congestion is.
const TIER_MEMORY: u32 = 100;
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

/// Who wanted the CPUs during a tick, as mean numbers of runnable tasks.
#[derive(Clone, Debug, Default)]
pub struct Contenders {
    /// A long statement's first quantum is in no tier: it gains nothing when others yield.
    pub tiers: BTreeMap<Tier, f64>,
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
    /// Each tier's smoothed number of tasks, and the ticks for which it is still expected.
    tiers: BTreeMap<Tier, (f64, u32)>,
    own: f64,
    neighbours: f64,
    congested_for: u32,
}

impl Yielding {
    pub fn update(&mut self, seen: &Contenders, load: &Load) -> Weights {
        for &tier in seen.tiers.keys() {
            self.tiers.entry(tier).or_default().1 = TIER_MEMORY;
        }
        self.tiers.retain(|tier, (tasks, ticks_left)| {
            let now = seen.tiers.get(tier).copied().unwrap_or_default();
            // Long statements are counted and not timed, so there is no noise to smooth.
            *tasks += (now - *tasks) * if tier.long { 1.0 } else { SMOOTHING };
            *ticks_left -= 1;
            *ticks_left > 0
        });
        self.own += (seen.own - self.own) * SMOOTHING;
        self.neighbours += (seen.neighbours / load.cpus - self.neighbours) * NEIGHBOUR_SMOOTHING;
        let is_congested = load.runnable() > load.cpus;
        self.congested_for =
            if is_congested { CONGESTION_MEMORY } else { self.congested_for.saturating_sub(1) };

        let greedy = self.neighbours.max(seen.neighbours / load.cpus / 2.0) > MAX_NEIGHBOURS;
        if self.congested_for == 0 || greedy || self.tiers.len() < 2 {
            return Weights::default();
        }
        let (mut weight, mut ahead) = (1.0, None);
        let weights = self.tiers.iter().map(|(&tier, &(tasks, _))| {
            let tasks = tasks.max(if tier.long { 1.0 } else { MIN_TASKS });
            weight = ahead.map_or(1.0, |ahead: f64| f64::min(weight, ahead / tasks));
            ahead = Some(weight * tasks + if ahead.is_none() { self.own } else { 0.0 });
            (tier, weight)
        });
        Weights(weights.collect())
    }
}
