//! Decides when replies under TLS are read. Each costs a trap into the kernel, which is nothing
//! beside a query of a millisecond, and a tenth of a point select.

use super::load::{Load, Pressure};

/// Up to this many replies per second and CPU, the probe costs about a hundredth of the CPUs.
const AFFORDABLE: f64 = 2_000.0;
/// In ticks: how long the probe may be costly and idle, with and without congestion.
const TRIAL: u32 = 12;
const CALM_TRIAL: u32 = 3;
/// In ticks: the rest after a trial in which nothing waited. It doubles each time.
const FIRST_REST: u32 = 50;
const LONGEST_REST: u32 = 200;

#[derive(Debug)]
pub struct Probing {
    on: bool,
    /// Ticks in a row for which it has been costly and idle, or has rested.
    ticks: u32,
    /// How long it must rest before the next trial.
    rest: u32,
}

impl Default for Probing {
    fn default() -> Self {
        Self { on: true, ticks: 0, rest: 0 }
    }
}

impl Probing {
    /// Whether to read replies during the next tick. `needed` says that requests are being paced.
    pub fn update(&mut self, load: &Load, replies: u64, needed: bool) -> bool {
        let affordable = replies as f64 <= AFFORDABLE * load.cpus * load.elapsed.as_secs_f64();
        let congested = load.pressure() == Pressure::Congested;
        self.ticks += 1;
        if needed || (affordable && (self.on || self.ticks > CALM_TRIAL)) {
            *self = Self::default();
        } else if self.on && self.ticks >= if congested { TRIAL } else { CALM_TRIAL } {
            // Congestion that comes later deserves a trial at once.
            let rest = if self.ticks >= TRIAL {
                (2 * self.rest).clamp(FIRST_REST, LONGEST_REST)
            } else {
                self.rest
            };
            *self = Self { on: false, ticks: 0, rest };
        } else if !self.on && congested && self.ticks >= self.rest {
            (self.on, self.ticks) = (true, 0);
        }
        self.on
    }
}
