//! What a storm is, for the demo and the bench alike.

use std::{ops::Range, time::Duration};

use anyhow::{Result, ensure};
use lab::{
    Lab,
    client::{Arrivals, Load, RunningLoad},
    pgbench,
};

pub const SECONDS: u64 = 15;

/// One connection per query, at a multiple of the database's capacity.
#[derive(Clone, Copy)]
pub struct Storm {
    /// The CPU time of each query.
    pub cost: Duration,
    pub overload: f64,
}

impl Storm {
    pub fn deadline(self) -> Duration {
        (15 * self.cost).max(Duration::from_millis(500))
    }

    /// How long the gate has to tell a storm from a burst.
    pub fn onset(self) -> Duration {
        (2 * self.deadline()).max(Duration::from_secs(3))
    }

    /// The part of a storm of `span` that is judged.
    pub fn window(self, span: Duration) -> Result<Range<Duration>> {
        let onset = self.onset();
        ensure!(span > onset, "this storm must outlast its onset of {onset:?}: raise --seconds");
        Ok(onset..span)
    }

    pub fn capacity(self, lab: &Lab) -> Result<f64> {
        pgbench::capacity(lab, self.cost, Duration::from_secs(3))
    }

    pub fn start(self, lab: &Lab, capacity: f64, span: Duration) -> RunningLoad {
        let load = Load {
            arrivals: Arrivals::steady(self.overload * capacity, span),
            query: lab.cpu_query(self.cost),
            deadline: self.deadline(),
            // Past the deadline, so that late answers are seen.
            patience: Some(2 * self.deadline()),
        };
        load.start(&lab.clients, lab.target())
    }
}
