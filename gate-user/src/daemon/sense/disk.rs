//! Measures how the database's statements wait for the disk.

use std::{collections::HashSet, time::Duration};

use gate_common::{
    record::Awaits,
    slots::Lane,
    table::Table,
    task::{Serves, Stall},
    time::Nanos,
};

use super::census::Roster;
use crate::{
    admission::{Disk, DiskWaits, Load},
    kernel::table::Mark,
    servers::{Role, postgres::WaitEvents},
};

/// Bounds one tick's looks at sleeping backends. A look takes 2 to 5 µs.
const MAX_LOOKS: usize = 256;

/// The disk during one tick.
#[derive(Clone, Debug, Default)]
pub struct DiskReading {
    /// The mean number of statements that waited for it, and how many keep it busy.
    pub queue: f64,
    pub depth: f64,
    /// Some while it is the bottleneck.
    pub load: Option<Load>,
    /// The same, while it is new connections that it holds up.
    pub for_newcomers: Option<Load>,
    /// The backends that wait for it now, themselves or through a parallel worker.
    pub readers: HashSet<u32>,
}

#[derive(Default)]
pub struct DiskMeter {
    disk: Disk,
    wait_events: Option<WaitEvents>,
    marks: [Mark; 4],
    /// The part of the backends asleep in a statement that lately waited for an I/O worker.
    io_share: f64,
}

impl DiskMeter {
    /// Turns to another server.
    pub fn follow(&mut self, postmaster: Option<u32>) {
        (self.wait_events, self.io_share) = (postmaster.and_then(WaitEvents::of), 0.0);
    }

    pub fn read(&mut self, table: &Table, roster: &Roster, cpus: &Load, now: Nanos) -> DiskReading {
        let totals = [
            table.sum(|stats| &stats.disk_waits),
            table.sum(|stats| &stats.disk_nanos),
            table.sum(|stats| &stats.stalled_on_disk),
            table.sum(|stats| &stats.stalled_otherwise),
        ];
        let [count, time, on_disk, otherwise] =
            [0, 1, 2, 3].map(|at| self.marks[at].advance(totals[at]));
        let (readers, waiting_now) = self.find_readers(roster, now);
        // A throttled disk works in bursts, which a look each tick may always hit. The sums miss
        // the waits that go on, and Unix sockets.
        let stalled = on_disk as f64 + self.io_share * otherwise as f64;
        let queue = waiting_now.max(stalled / cpus.elapsed.as_nanos() as f64);
        let waits = DiskWaits { count, time: Duration::from_nanos(time), queue };
        // A server with one thread has no queue but for that thread.
        let load = self.disk.review(waits, cpus).filter(|_| !cpus.single_threaded);
        let for_newcomers = load.filter(|_| {
            let records = table.entries().filter(|entry| entry.lane() == Lane::Newcomers);
            let backends = records.filter_map(|entry| match entry.record.awaits() {
                Awaits::Server { pid } => pid,
                Awaits::Client => None,
            });
            let (reading, all) = backends.fold((0, 0), |(reading, all), pid| {
                (reading + u32::from(readers.contains(&pid)), all + 1)
            });
            self.disk.holds_up_newcomers((!readers.is_empty()).then_some((reading, all)))
        });
        DiskReading { queue, depth: self.disk.depth(), load, for_newcomers, readers }
    }

    /// Gives them, and the number of tasks that wait.
    fn find_readers(&mut self, roster: &Roster, now: Nanos) -> (HashSet<u32>, f64) {
        let (mut readers, mut sleepers, mut on_disk) = (HashSet::new(), Vec::new(), 0.0);
        let mut is_in_use = false;
        for (sighting, task) in roster.tasks() {
            let (pid, stall) = (sighting.pid, task.stall(now).map(|(stall, _)| stall));
            sleepers.extend((stall == Some(Stall::Other)).then_some(pid));
            if stall != Some(Stall::Disk) {
                continue;
            }
            is_in_use = true;
            let backend = match Role::from_word(task.role.get()) {
                Some(Role::Worker { .. }) => roster.leader_of(pid),
                Some(Role::Backend) => Some(pid),
                _ => (task.serves() == Serves::Client).then_some(pid),
            };
            on_disk += f64::from(backend.is_some());
            readers.extend(backend);
        }
        let Some(events) = self.wait_events.filter(|_| is_in_use || self.io_share > 0.0) else {
            return (readers, on_disk);
        };
        let looked_at = &sleepers[..sleepers.len().min(MAX_LOOKS)];
        let waiting = Vec::from_iter(looked_at.iter().filter(|&&pid| events.is_io(pid)));
        if !looked_at.is_empty() {
            self.io_share = waiting.len() as f64 / looked_at.len() as f64;
        }
        readers.extend(waiting);
        (readers, on_disk + self.io_share * sleepers.len() as f64)
    }
}
