//! The controller that sets the limit from scheduler latency.

use super::load::{Load, Pressure};

/// One holder per CPU to run, and one to take over while the first one's slot changes hands.
const CONGESTED_PER_CPU: f64 = 2.0;
const CALM_PER_CPU: f64 = 6.0;
const CEILING: f64 = 8192.0;

/// How the limit was used during a tick.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Somebody was waiting for a good part of it.
    pub waiting: bool,
    /// More hold a slot than would be let in now.
    pub over_limit: bool,
}

#[derive(Debug)]
pub struct Controller {
    limit: f64,
    /// The last cut has not taken effect yet.
    cutting: bool,
}

impl Controller {
    pub fn new(cpus: f64) -> Self {
        Self { limit: (CALM_PER_CPU * cpus).max(2.0), cutting: false }
    }

    pub fn limit(&self) -> u32 {
        self.limit.round() as u32
    }

    pub fn update(&mut self, load: &Load, demand: Demand) {
        let floor = (CONGESTED_PER_CPU * load.cpus).max(2.0);
        let calm = (CALM_PER_CPU * load.cpus).max(floor);
        self.cutting &= demand.over_limit;
        let next = match load.pressure() {
            Pressure::Room if demand.waiting => self.limit * 2.0,
            Pressure::Slack if demand.waiting => self.limit * 1.15,
            Pressure::Full if demand.waiting => self.limit,
            Pressure::Congested if self.cutting => self.limit,
            Pressure::Congested => {
                self.cutting = self.limit > floor;
                self.limit * (CONGESTED_PER_CPU / load.stretch()).clamp(1.0 / 3.0, 0.9)
            }
            _ => self.limit + (calm - self.limit) / 8.0,
        };
        self.limit = next.min(CEILING).max(floor);
    }
}
