//! The main signal: how many of the database's tasks want a CPU.

use std::time::Duration;

/// The CPUs are full from this many runnable tasks for each. It leaves room for a neighbour's
/// odd jobs and for the kernel's.
const FULL: f64 = 0.9;

/// How the database's tasks fared on its CPUs during one tick. For a single-threaded server, that
/// is its serving thread alone.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub elapsed: Duration,
    /// The CPUs that the database may use. A quota makes it a fraction.
    pub cpus: f64,
    /// The time that its tasks were runnable but not running.
    pub waited: Duration,
    pub ran: Duration,
    /// The time that new connections waited to be accepted.
    pub unaccepted: Duration,
    /// One thread does all of its work.
    pub single_threaded: bool,
}

impl Load {
    pub fn idle(cpus: f64) -> Self {
        Self {
            elapsed: super::TICK,
            cpus,
            waited: Duration::ZERO,
            ran: Duration::ZERO,
            unaccepted: Duration::ZERO,
            single_threaded: false,
        }
    }

    /// The mean number of its tasks that were on a CPU or waiting for one.
    pub fn runnable(&self) -> f64 {
        (self.waited + self.ran).div_duration_f64(self.elapsed)
    }

    pub fn is_full(&self) -> bool {
        self.runnable() >= FULL * self.cpus
    }

    /// How many times longer work takes than it would alone.
    pub fn stretch(&self) -> f64 {
        // A few slow wake-ups of an idle database say nothing.
        1.0 + self.waited.max(self.unaccepted).div_duration_f64(self.ran.max(self.elapsed / 10))
    }

    /// The share of its CPUs that the database used.
    pub fn usage(&self) -> f64 {
        self.ran.div_duration_f64(self.elapsed) / self.cpus
    }
}

/// Finds out that an unknown server has one thread, however many CPUs it may use.
#[derive(Debug, Default)]
pub struct Threads {
    is_one: bool,
}

impl Threads {
    /// Runnable tasks that are one busy thread, give or take its naps and its helpers.
    const ONE: std::ops::Range<f64> = 0.6..1.2;

    /// The same load, on the CPUs that the server is able to use.
    pub fn review(&mut self, load: Load) -> Load {
        let queues_to_be_accepted = load.unaccepted > (2 * load.waited).max(load.elapsed / 2);
        self.is_one |= queues_to_be_accepted && Self::ONE.contains(&load.runnable());
        self.is_one &=
            load.ran < load.elapsed.mul_f64(Self::ONE.end) && load.runnable() < 2.0 * Self::ONE.end;
        let single_threaded = load.single_threaded || self.is_one;
        let cpus = if single_threaded { load.cpus.min(1.0) } else { load.cpus };
        Load { cpus, single_threaded, ..load }
    }
}
