//! What a storm is, for the demo and the bench alike.

use std::{ops::Range, time::Duration};

use anyhow::{Result, ensure};
use lab::{
    Lab,
    client::{Arrivals, Load, RunningLoad},
    pgbench,
    services::Service,
};

pub const SECONDS: u64 = 15;

/// The storm that most cases use.
pub const USUAL: Storm = Storm { cost: Duration::from_millis(20), overload: 10.0 };

const CAPACITY_SPAN: Duration = Duration::from_secs(3);

/// One connection per query, at a multiple of the database's capacity.
#[derive(Clone, Copy)]
pub struct Storm {
    /// The CPU time of each query.
    pub cost: Duration,
    pub overload: f64,
}

impl Storm {
    /// By then the gate has recognised the usual storm, and cleared its first backlog.
    pub const RECOGNISED: Duration = Duration::from_millis(1500);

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
        match lab.services.first() {
            Some(service) => self.capacity_of(lab, service),
            None => pgbench::capacity(lab, self.cost, CAPACITY_SPAN),
        }
    }

    pub fn capacity_of(self, lab: &Lab, service: &Service) -> Result<f64> {
        lab.clients.capacity(&service.destination, &service.cpu_query(self.cost), CAPACITY_SPAN)
    }

    pub fn start(self, lab: &Lab, capacity: f64, span: Duration) -> RunningLoad {
        self.load(lab.cpu_query(self.cost), capacity, span).start(&lab.clients, lab.destination())
    }

    /// Each `seed` gives other arrivals.
    pub fn seeded(self, lab: &Lab, capacity: f64, span: Duration, seed: u64) -> Load {
        let arrivals = Arrivals::Poisson { per_second: self.overload * capacity, span, seed };
        Load { arrivals, ..self.load(lab.cpu_query(self.cost), capacity, span) }
    }

    pub fn load(self, query: String, capacity: f64, span: Duration) -> Load {
        Load {
            arrivals: Arrivals::steady(self.overload * capacity, span),
            query,
            deadline: self.deadline(),
            // Past the deadline, so that late answers are seen.
            patience: Some(2 * self.deadline()),
        }
    }
}
