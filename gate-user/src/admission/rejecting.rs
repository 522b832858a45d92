//! Decides how much of a storm is rejected in the kernel, with a reset. A refusal in the server's
//! own words costs the database's CPUs some fifty times as much.

use super::{Arrivals, Load};

/// Refusals per second: for each CPU, which is some 6% of it, and for the refuser's one thread.
const BUDGET_PER_CPU: f64 = 600.0;
const MAX_BUDGET: f64 = 3000.0;
/// A storm beyond the budget gets only this part of it, since many are not told why in any case.
const SPENT_BEYOND: f64 = 0.5;
/// The weight of one tick in the lasting excess.
const SMOOTHING: f64 = 0.2;

#[derive(Debug, Default)]
pub struct Rejecting {
    /// Arrivals per second beyond those that got in, lately.
    excess: f64,
    share: f64,
}

impl Rejecting {
    /// Gives the share of the excess to reject. That takes more than one tick's chance to begin, and
    /// ends with the first tick that is within the budget.
    pub fn update(&mut self, seen: &Arrivals, load: &Load) -> f64 {
        let excess = (seen.offered + seen.rejected).saturating_sub(seen.established);
        let now = excess as f64 / load.elapsed.as_secs_f64();
        self.excess += (now - self.excess) * SMOOTHING;
        let budget = (BUDGET_PER_CPU * load.cpus).clamp(BUDGET_PER_CPU, MAX_BUDGET);
        let wanted = 1.0 - SPENT_BEYOND * budget / now;
        self.share = match seen.rejected {
            _ if self.excess.min(now) <= budget => 0.0,
            rejected if rejected == 0 || self.share == 0.0 => wanted,
            // Each client's surplus is only an estimate, and too high a one would idle the CPUs.
            rejected => wanted.min(self.share * wanted * excess as f64 / rejected as f64),
        };
        self.share
    }
}
