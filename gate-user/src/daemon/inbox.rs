//! What the watch thread notes tick by tick, and the main thread takes each second.

use super::sense::disk::DiskReading;
use crate::{
    activity::Activity,
    admission::{
        Load,
        episodes::{DiskUse, Sightings},
    },
};

#[derive(Default)]
pub struct Inbox {
    pub sightings: Sightings,
    /// In any of the ticks.
    pub shed_statements: bool,
    ticks: u32,
    /// Summed over the ticks, the second weighted by the first.
    usage: f64,
    stretch: f64,
    /// Summed over the ticks.
    disk: DiskUse,
}

impl Inbox {
    pub fn record(&mut self, load: &Load, disk: &DiskReading, activity: &Activity) {
        let usage = load.usage().min(1.0);
        self.ticks += 1;
        self.usage += usage;
        self.stretch += usage * Load { waited: load.waited + activity.queued, ..*load }.stretch();
        self.disk.queue += disk.queue;
        self.disk.depth += disk.depth;
        self.disk.bottleneck += f64::from(disk.load.is_some());
        self.sightings.record(activity);
        self.shed_statements |= activity.shedding;
    }

    pub fn cpu_usage(&self) -> f64 {
        self.usage / f64::from(self.ticks.max(1))
    }

    pub fn disk(&self) -> DiskUse {
        let (DiskUse { queue, depth, bottleneck }, ticks) =
            (self.disk, f64::from(self.ticks.max(1)));
        DiskUse { queue: queue / ticks, depth: depth / ticks, bottleneck: bottleneck / ticks }
    }

    pub fn stretch(&self) -> f64 {
        if self.usage > 0.0 { self.stretch / self.usage } else { 1.0 }
    }
}
