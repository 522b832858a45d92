//! Measures how long the database's tasks waited for a CPU, and how long they ran.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use gate_common::{stats::Histogram, time::Nanos};
use procfs::process::Schedstat;

use super::{
    cgroup::{Cgroup, CpuClock},
    clock::Now,
    table::{Mark, SharedTable},
    task,
};
use crate::admission::Load;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Scheduler tracepoints, which see every task
    #[default]
    Tracepoints,
    /// Each task's schedstat file, which needs no tracing
    Schedstat,
}

/// Whose time is the database's.
#[derive(Clone)]
pub enum Subject {
    Cgroup(Cgroup),
    /// A single-threaded server's. Its snapshots and its I/O threads say nothing of this one.
    Thread(u32),
}

pub struct LoadMeter {
    source: Source,
    subject: Subject,
    /// Kept open, since finding it again each tick would be much of an idle daemon's work.
    clock: Option<CpuClock>,
    table: SharedTable,
    /// The totals at the last reading.
    at: Nanos,
    ran: Duration,
    waited: Duration,
    unaccepted_nanos: Mark,
    tasks: HashMap<u32, Schedstat>,
}

impl LoadMeter {
    pub fn new(source: Source, subject: Subject, table: SharedTable) -> Result<Self> {
        let clock = match &subject {
            Subject::Cgroup(cgroup) => Some(cgroup.cpu_clock()?),
            Subject::Thread(_) => None,
        };
        let (at, ran, waited, unaccepted_nanos, tasks) = Default::default();
        let mut meter =
            Self { source, subject, clock, table, at, ran, waited, unaccepted_nanos, tasks };
        meter.read(1.0, Duration::ZERO, Now::read().stamp);
        Ok(meter)
    }

    /// The load since the last reading. The hooks count a wait when it ends, so those `under_way`
    /// are added.
    pub fn read(&mut self, cpus: f64, under_way: Duration, now: Nanos) -> Load {
        let elapsed = now.since(std::mem::replace(&mut self.at, now)).duration();
        let (ran_in_all, waited_in_all) = match self.subject {
            Subject::Cgroup(_) => (
                self.clock.as_ref().and_then(CpuClock::read),
                Nanos(self.table.sum(|stats| &stats.sched_latency.sum)).duration() + under_way,
            ),
            Subject::Thread(pid) => (
                task::schedstat(pid).map(|stat| Duration::from_nanos(stat.sum_exec_runtime)),
                self.table.tasks().get(pid).map_or(self.waited, |task| task.busy(now).duration()),
            ),
        };
        let ran_in_all = ran_in_all.unwrap_or(self.ran);
        let ran = ran_in_all.saturating_sub(std::mem::replace(&mut self.ran, ran_in_all));
        let traced =
            waited_in_all.saturating_sub(std::mem::replace(&mut self.waited, waited_in_all));
        // Of one thread, the hooks give the wait together with the run.
        let traced = if self.clock.is_none() { traced.saturating_sub(ran) } else { traced };
        let unaccepted = self.table.sum(|stats| &stats.accept_sojourn.sum);
        Load {
            elapsed,
            cpus,
            waited: if self.source == Source::Schedstat { self.scan(elapsed, ran) } else { traced },
            ran,
            single_threaded: matches!(self.subject, Subject::Thread(_)),
            unaccepted: Duration::from_nanos(self.unaccepted_nanos.advance(unaccepted)),
        }
    }

    /// Gives the time waited, and fills the histogram with each task's mean wait.
    fn scan(&mut self, elapsed: Duration, ran: Duration) -> Duration {
        let threads = match &self.subject {
            Subject::Cgroup(cgroup) => cgroup.threads(),
            Subject::Thread(pid) => vec![*pid],
        };
        let tasks = threads.into_iter().filter_map(|pid| Some((pid, task::schedstat(pid)?)));
        let before = std::mem::replace(&mut self.tasks, tasks.collect());
        if before.is_empty() {
            return Duration::ZERO;
        }
        let histogram = &self.table.stats(0).sched_latency;
        let (mut waited, mut seen_running) = (0, 0);
        for (pid, stat) in &self.tasks {
            let grown = |field: fn(&Schedstat) -> u64| {
                field(stat).saturating_sub(before.get(pid).map_or(0, field))
            };
            let waits = grown(|stat| stat.pcount);
            // Since Linux 6.12 the sum can include a sleep, which may be of any length.
            let delay = grown(|stat| stat.run_delay).min(Nanos::from(2 * elapsed).0);
            if let Some(mean) = delay.checked_div(waits) {
                histogram.buckets[Histogram::bucket(Nanos(mean))].add(waits);
                histogram.sum.add(delay);
            }
            waited += delay;
            seen_running += grown(|stat| stat.sum_exec_runtime);
        }
        // Backends that have exited are gone from the scan. Take them to have fared like the rest.
        let seen_running = Duration::from_nanos(seen_running).max(Duration::from_millis(1));
        Duration::from_nanos(waited).mul_f64(ran.div_duration_f64(seen_running).max(1.0))
    }
}
