//! One lane's waiters, each in its valve's own line.
//!
//! Only lines are ordered, never waiters, so the cost of an operation does not depend on how many
//! wait.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashSet, VecDeque},
    time::{Duration, Instant},
};

use gate_common::{origin::ClientId, rejects::Rejects};

use super::{
    codel::Backlog,
    policy::{Priority, Wait},
};

/// Clients beyond this many share a line.
pub const MAX_VALVES: usize = 4096;
/// Arrivals and grants are remembered for about this long.
const MEMORY: Duration = Duration::from_secs(4);
/// A valve that is not among the worst is spared until it has fallen this far behind.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(1);

/// One client, within one class's terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Valve {
    pub priority: Priority,
    pub wait: Wait,
    pub client: ClientId,
}

#[derive(Debug)]
pub struct Waiter<T> {
    pub since: Instant,
    pub valve: Valve,
    pub item: T,
}

#[derive(Debug)]
struct Line<T> {
    waiters: VecDeque<Waiter<T>>,
    /// Its recent arrivals.
    demand: f64,
    /// The share of them that is beyond its fair share, and the share that the kernel side rejects.
    surplus: f64,
    rejected: f64,
    /// Its place among the lines of its priority, which take turns.
    turn: u64,
    /// None if CoDel spares it.
    exposure: Option<Exposure>,
}

/// The order in which lines are dropped from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Exposure {
    priority: Reverse<Priority>,
    /// How many times its demand can be doubled within that of its heaviest peer. Lines that are
    /// about as heavy rank equal, or the lightest of them by chance would get all the grants.
    lightness: u32,
}

/// The lines that have waiters, in each order that is needed.
#[derive(Debug, Default)]
struct Index {
    by_turn: BTreeSet<(Priority, u64, Valve)>,
    by_age: BTreeSet<(Instant, Valve)>,
    exposed_by_age: BTreeSet<(Instant, Valve)>,
    by_exposure: BTreeSet<(Exposure, Instant, Valve)>,
    len: usize,
    exposed: usize,
}

/// What the [`Index`] knows of a line that has waiters.
#[derive(Clone, Copy)]
struct Keys {
    turn: u64,
    oldest: Instant,
    exposure: Option<Exposure>,
    len: usize,
}

#[derive(Debug)]
pub struct Queue<T> {
    lines: BTreeMap<Valve, Line<T>>,
    index: Index,
    turns: u64,
    merged: u64,
    /// Recent grants.
    supply: f64,
    /// The time that all waiters together have waited, up to `counted_to`.
    waited: Duration,
    counted_to: Instant,
}

impl<T> Queue<T> {
    pub fn new(now: Instant) -> Self {
        Self {
            lines: BTreeMap::new(),
            index: Index::default(),
            turns: 0,
            merged: 0,
            supply: 0.0,
            waited: Duration::ZERO,
            counted_to: now,
        }
    }

    pub fn len(&self) -> usize {
        self.index.len
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many waiters have had to share a line.
    pub fn merged(&self) -> u64 {
        self.merged
    }

    pub fn oldest(&self) -> Option<(Instant, Valve)> {
        self.index.by_age.first().copied()
    }

    /// The waiters that CoDel may drop.
    pub fn backlog(&self) -> Backlog {
        Backlog {
            len: self.index.exposed,
            oldest: self.index.exposed_by_age.first().map(|&(since, _)| since),
        }
    }

    /// Each valve, its arrivals per second, and its waiters.
    pub fn valves(&self) -> impl Iterator<Item = (Valve, f64, usize)> {
        self.lines
            .iter()
            .map(|(&valve, line)| (valve, line.demand / MEMORY.as_secs_f64(), line.waiters.len()))
    }

    /// Gives the number of waiters that were in its valve already.
    pub fn push(&mut self, waiter: Waiter<T>, now: Instant) -> usize {
        let mut valve = waiter.valve;
        if self.lines.len() >= MAX_VALVES && !self.lines.contains_key(&valve) {
            valve.client = ClientId::default();
            self.merged += 1;
        }
        self.turns += 1;
        let turn = self.turns;
        self.change(valve, now, |line| {
            if line.waiters.is_empty() {
                line.turn = turn;
            }
            line.demand += 1.0 / (1.0 - line.rejected);
            line.waiters.push_back(waiter);
            line.waiters.len() - 1
        })
    }

    /// The next to be granted: of the most important lines, the one whose turn it is.
    ///
    /// Newest-first holds only for a line that is being dropped from, since its oldest are lost
    /// anyway. In any other they would just wait longer.
    pub fn pop_next(&mut self, newest_first: bool, now: Instant) -> Option<Waiter<T>> {
        let &(.., valve) = self.index.by_turn.first()?;
        (self.turns, self.supply) = (self.turns + 1, self.supply + 1.0);
        let turn = self.turns;
        self.change(valve, now, |line| {
            line.turn = turn;
            if newest_first && line.exposure.is_some() {
                line.waiters.pop_back()
            } else {
                line.waiters.pop_front()
            }
        })
    }

    pub fn pop_oldest(&mut self, now: Instant) -> Option<Waiter<T>> {
        self.change(self.oldest()?.1, now, |line| line.waiters.pop_front())
    }

    /// The oldest waiter of the heaviest valve in the least important class.
    pub fn pop_victim(&mut self, now: Instant) -> Option<Waiter<T>> {
        self.change(self.index.by_exposure.first()?.2, now, |line| line.waiters.pop_front())
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool, now: Instant) {
        for valve in Vec::from_iter(self.lines.keys().copied()) {
            self.change(valve, now, |line| line.waiters.retain(|waiter| keep(&waiter.item)));
        }
    }

    /// Lets the past fade. Gives the time that all waiters together have waited since the last call.
    pub fn tick(&mut self, elapsed: Duration, now: Instant) -> Duration {
        let kept = (-elapsed.div_duration_f64(MEMORY)).exp();
        self.supply *= kept;
        self.lines.retain(|_, line| {
            line.demand *= kept;
            line.demand > 0.25 || !line.waiters.is_empty()
        });
        self.count_waiting(now);
        std::mem::take(&mut self.waited)
    }

    /// Decides which valves CoDel may drop from, and in what order.
    ///
    /// Grants are shared out by priority and then evenly, and a valve that asks for no more than
    /// its share is spared. Otherwise it would be hit whenever the heavy ones stood empty.
    pub fn rank(&mut self, now: Instant) {
        let mut order: Vec<_> =
            self.lines.iter().map(|(&valve, line)| (valve, line.demand)).collect();
        order.sort_unstable_by(|a, b| {
            a.0.priority.cmp(&b.0.priority).then(a.1.total_cmp(&b.1)).then(a.0.cmp(&b.0))
        });
        let Some(&(worst, _)) = order.iter().rfind(|(valve, _)| valve.wait != Wait::Patient) else {
            return;
        };
        let mut supply = self.supply;
        for peers in order.chunk_by(|a, b| a.0.priority == b.0.priority) {
            let sheddable = peers.iter().filter(|(valve, _)| valve.wait != Wait::Patient);
            let heaviest = sheddable.fold(0.0, |most, &(_, demand)| demand.max(most));
            let mean = peers.iter().map(|(_, demand)| demand).sum::<f64>() / peers.len() as f64;
            for (&(valve, demand), left) in peers.iter().zip((1..=peers.len()).rev()) {
                let share = supply / left as f64;
                supply -= demand.min(share);
                let exposure = Exposure {
                    priority: Reverse(valve.priority),
                    lightness: (heaviest / demand).log2() as u32,
                };
                let among_worst = valve.priority == worst.priority && demand >= mean / 4.0;
                self.change(valve, now, |line| {
                    let behind = line
                        .waiters
                        .front()
                        .is_some_and(|first| now - first.since >= BENEFIT_OF_DOUBT);
                    let greedy =
                        demand > share && (among_worst || behind || line.exposure.is_some());
                    line.surplus = (1.0 - share / demand).max(0.0);
                    line.exposure = (valve.wait != Wait::Patient && (greedy || valve == worst))
                        .then_some(exposure);
                });
            }
        }
    }

    /// Picks the clients to reject this `share` of the surplus from: those that are dropped from,
    /// and that the kernel side can tell by their address. Gives the chance for each.
    pub fn reject(&mut self, share: f64, spared: &[ClientId]) -> Vec<(ClientId, f64)> {
        let mut places = HashSet::new();
        let lines = self.lines.iter_mut().filter_map(|(&Valve { client, .. }, line)| {
            let is_picked = share > 0.0
                && line.exposure.is_some()
                && client.cgroup().is_none()
                && !spared.contains(&client)
                && places.insert(Rejects::place_of(client));
            line.rejected = if is_picked { share * line.surplus } else { 0.0 };
            is_picked.then_some((client, line.rejected))
        });
        lines.collect()
    }

    /// The only way to change a line, so that the index stays true.
    fn change<R>(
        &mut self,
        valve: Valve,
        now: Instant,
        change: impl FnOnce(&mut Line<T>) -> R,
    ) -> R {
        self.count_waiting(now);
        let new = || {
            let (waiters, demand, surplus, rejected, turn, exposure) = Default::default();
            Line { waiters, demand, surplus, rejected, turn, exposure }
        };
        let line = self.lines.entry(valve).or_insert_with(new);
        let before = line.keys();
        let result = change(line);
        self.index.update(valve, before, line.keys());
        result
    }

    fn count_waiting(&mut self, now: Instant) {
        self.waited += now.duration_since(self.counted_to) * self.len() as u32;
        self.counted_to = now;
    }
}

impl<T> Line<T> {
    fn keys(&self) -> Option<Keys> {
        let oldest = self.waiters.front()?.since;
        Some(Keys { turn: self.turn, oldest, exposure: self.exposure, len: self.waiters.len() })
    }
}

impl Index {
    fn update(&mut self, valve: Valve, before: Option<Keys>, after: Option<Keys>) {
        fn rekey<K: Ord>(
            set: &mut BTreeSet<K>,
            keys: [Option<Keys>; 2],
            key: impl Fn(Keys) -> Option<K>,
        ) {
            let [old, new] = keys.map(|keys| keys.and_then(&key));
            if old != new {
                old.map(|old| set.remove(&old));
                set.extend(new);
            }
        }
        let both = [before, after];
        rekey(&mut self.by_turn, both, |keys| Some((valve.priority, keys.turn, valve)));
        rekey(&mut self.by_age, both, |keys| Some((keys.oldest, valve)));
        rekey(&mut self.exposed_by_age, both, |keys| keys.exposure.map(|_| (keys.oldest, valve)));
        rekey(&mut self.by_exposure, both, |keys| {
            keys.exposure.map(|exposure| (exposure, keys.oldest, valve))
        });

        let len = |keys: Option<Keys>| keys.map_or(0, |keys| keys.len);
        let exposed = |keys: Option<Keys>| len(keys.filter(|keys| keys.exposure.is_some()));
        self.len = self.len + len(after) - len(before);
        self.exposed = self.exposed + exposed(after) - exposed(before);
    }
}
