//! Goes through the database's tasks that have been awake: what each is, and what it wanted.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gate_common::{
    origin::ClassId,
    task::{Activity, Serves, Task},
    time::Nanos,
};

use crate::{
    admission::{Contenders, Tier},
    daemon::classes::Classes,
    kernel::{
        table::{Mark, SharedTable},
        task,
    },
    servers::{Member, Role},
};

/// Bounds the reads of `/proc` in one tick. Tasks beyond it wait for the next.
const MAX_LOOKUPS: usize = 128;

/// One task that was awake during a tick, or sleeps in the middle of a statement.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub pid: u32,
    /// During the tick: on a CPU; on one or waiting for one; and the part of that which went to
    /// statements that ended short.
    pub cpu: Duration,
    busy: Duration,
    busy_when_short: Duration,
}

/// The tasks of one tick, and the means to tell what each is doing now.
#[derive(Clone)]
pub struct Roster {
    pub sightings: Arc<[Sighting]>,
    table: SharedTable,
    pub classes: Arc<Classes>,
    /// The server's thread that runs the gate's kills, which must not wait behind their victims.
    pub hurried: Option<u32>,
    server: u32,
    role: Option<fn(Member) -> Option<Role>>,
}

#[derive(Default)]
pub struct Census {
    totals: HashMap<u32, [Nanos; 3]>,
    neighbour_nanos: Mark,
}

impl Census {
    pub fn take(
        &mut self,
        table: &SharedTable,
        classes: &Arc<Classes>,
        server: u32,
        now: Nanos,
    ) -> Roster {
        let tasks = table.tasks();
        let (mut before, mut sightings) = (std::mem::take(&mut self.totals), Vec::new());
        let is_at_work = |task: &&Task| {
            task.activity() != Activity::Asleep || task.is_unanswered() || task.stall(now).is_some()
        };
        let stayed = before.keys().filter_map(|&pid| tasks.get(pid)).filter(is_at_work);
        let mut awake = Vec::from_iter(stayed.chain(tasks.take_stirred()).map(Task::pid));
        awake.sort_unstable();
        awake.dedup();
        // A sleeper's totals are kept for as long as it lives, so that it can be seen to grow.
        before.retain(|&pid, _| tasks.get(pid).is_some());
        for (pid, task) in awake.into_iter().filter_map(|pid| Some((pid, tasks.get(pid)?))) {
            let totals = [task.cpu(now), task.busy(now), task.busy_when_short()];
            let last = before.insert(pid, totals).unwrap_or_default();
            let [cpu, busy, busy_when_short] =
                [0, 1, 2].map(|at| totals[at].since(last[at]).duration());
            // One that is older than the gate comes with the CPU time of its whole life.
            sightings.push(Sighting { pid, cpu: cpu.min(busy), busy, busy_when_short });
        }
        self.totals = before;
        let role = crate::servers::Kind::of(table.protocol()).role;
        Roster {
            sightings: sightings.into(),
            table: table.clone(),
            classes: classes.clone(),
            hurried: None,
            server,
            role,
        }
    }

    /// The time that greedy neighbours have taken since the last call.
    pub fn neighbours(&mut self, table: &SharedTable) -> Duration {
        Duration::from_nanos(self.neighbour_nanos.advance(table.sum(|it| &it.neighbour_nanos)))
    }
}

impl Roster {
    pub fn awake(&self) -> impl Iterator<Item = u32> {
        self.sightings.iter().map(|sighting| sighting.pid)
    }

    pub fn task(&self, pid: u32) -> Option<&Task> {
        self.table.tasks().get(pid)
    }

    /// How many tasks want a CPU now, but for the server's own, and how many of those are in long statements.
    pub fn runnable(&self) -> (u32, u32) {
        let runnable = self.tasks().filter(|(_, task)| {
            task.activity() != Activity::Asleep
                && Role::from_word(task.role.get()) != Some(Role::Own)
        });
        runnable.fold((0, 0), |(all, long), (_, task)| (all + 1, long + u32::from(task.is_long())))
    }

    pub fn tasks(&self) -> impl Iterator<Item = (&Sighting, &Task)> {
        self.sightings.iter().filter_map(|it| Some((it, self.table.tasks().get(it.pid)?)))
    }

    /// The time that tasks have waited for a CPU so far, and wait on.
    pub fn waits_under_way(&self, now: Nanos) -> Duration {
        self.tasks().map(|(_, task)| task.time_in(Activity::Ready, now).duration()).sum()
    }

    /// Backends that sleep in the middle of a statement.
    pub fn blocked(&self) -> u32 {
        let is_blocked = |task: &Task| task.is_unanswered() && task.activity() == Activity::Asleep;
        self.tasks().filter(|(_, task)| is_blocked(task)).count() as u32
    }

    /// It may read `/proc`, once in a task's life if the role can be told.
    pub fn role(&self, pid: u32) -> Option<Role> {
        let task = self.table.tasks().get(pid)?;
        if task.serves() == Serves::Replica || self.hurried == Some(pid) {
            return Some(Role::Own);
        }
        Role::from_word(task.role.get()).or_else(|| {
            let role = self.role?(Member { pid, server: self.server, serves: task.serves() })?;
            task.role.set(role.into());
            Some(role)
        })
    }

    /// The backend whose statement a worker runs a part of.
    pub fn leader_of(&self, worker: u32) -> Option<u32> {
        let Role::Worker { leader } = self.role(worker)? else { return None };
        let is_in_container = task::own_pid(self.server) != Some(self.server);
        if !is_in_container {
            return Some(leader);
        }
        self.awake().find(|&pid| task::own_pid(pid) == Some(leader))
    }

    /// By its client's address, cgroup and login.
    pub fn class(&self, task: &Task) -> ClassId {
        self.table.first_class(task.class(), task.login_class())
    }

    /// None for a task that does not yield.
    pub fn tier(&self, pid: u32) -> Option<Tier> {
        let tasks = self.table.tasks();
        let (task, long) = match self.role(pid)? {
            Role::Own => return None,
            Role::Backend => tasks.get(pid).map(|task| (task, task.is_long()))?,
            // A statement that has workers is long, though each of them naps for the others.
            Role::Worker { .. } => {
                (self.leader_of(pid).and_then(|it| tasks.get(it)).or(tasks.get(pid))?, true)
            }
        };
        let priority = self.classes.get(self.class(task)).priority;
        let tier = if task.is_abandoned() { Tier::LAST } else { Tier { priority, long } };
        (!task.is_cancelled()).then_some(tier)
    }

    pub fn contenders(&self, elapsed: Duration, neighbours: Duration) -> Contenders {
        let neighbours = neighbours.div_duration_f64(elapsed);
        let (mut seen, mut lookups) = (Contenders { neighbours, ..Contenders::default() }, 0);
        for (sighting, task) in self.tasks() {
            lookups += usize::from(task.role.get() == 0);
            let is_known = task.role.get() != 0 || lookups <= MAX_LOOKUPS;
            let Some(tier) = is_known.then(|| self.tier(sighting.pid)).flatten() else {
                seen.own += sighting.busy.div_duration_f64(elapsed);
                continue;
            };
            let demand = seen.priorities.entry(tier.priority).or_default();
            let runnable = f64::from(task.activity() != Activity::Asleep);
            *(if tier.long { &mut demand.long } else { &mut demand.fresh }) += runnable;
            let cpus = sighting.cpu.div_duration_f64(elapsed);
            let (mut short, mut short_share) = (0.0, 0.0);
            if self.role(sighting.pid) == Some(Role::Backend) {
                short = sighting.busy_when_short.div_duration_f64(elapsed);
                short_share = sighting.busy_when_short.div_duration_f64(sighting.busy).min(1.0);
                // Most backends of brief connections are gone by the tick, and their times too.
                if task.is_starting_up() {
                    (short, short_share) = (short.max(runnable), 1.0);
                }
            }
            demand.short += short;
            demand.short_cpus += cpus * short_share;
            demand.other_cpus += cpus * (1.0 - short_share);
        }
        seen
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::TICK;

    /// Or long statements would not yield to logins.
    #[test]
    fn backends_that_are_starting_up_count_as_short_work() {
        let table = SharedTable::detached();
        let classes = Classes::new(toml::from_str("name = 'a'\nport = 1").unwrap()).into();
        let tasks = table.tasks();
        for task in [tasks.enrol_new(1), tasks.enrol_new(2), tasks.enrol(3, Nanos::millis(900))] {
            task.role.set(Role::Backend.into());
            task.wake(Nanos(0));
            tasks.stir(task.pid());
        }
        let roster = Census::default().take(&table, &classes, 0, Nanos(0));
        let seen = roster.contenders(TICK, Duration::ZERO);
        let demands = Vec::from_iter(seen.priorities.values().map(|it| (it.fresh, it.short)));
        assert_eq!(demands, [(3.0, 2.0)]);
    }
}
