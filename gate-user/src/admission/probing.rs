//! Decides when replies under TLS are read. Each costs a trap into the kernel, which is nothing
//! beside a query of a millisecond, and a tenth of a point select.

use super::signal::Load;

/// Up to this many replies per second and CPU, the probe costs about a hundredth of the CPUs.
const AFFORDABLE: f64 = 2_000.0;
/// It takes this many ticks in a row to change, since attaching and detaching are slow.
const TICKS_TO_CHANGE: u32 = 3;

#[derive(Debug, Default)]
pub struct Probing {
    resting: bool,
    streak: u32,
}

impl Probing {
    /// Whether to read replies during the next tick. `needed` says that requests are being paced.
    pub fn update(&mut self, load: &Load, replies: u64, needed: bool) -> bool {
        let is_costly = replies as f64 > AFFORDABLE * load.cpus * load.elapsed.as_secs_f64();
        self.streak = if is_costly == self.resting { 0 } else { self.streak + 1 };
        if needed || self.streak >= TICKS_TO_CHANGE {
            *self = Self { resting: is_costly && !needed, streak: 0 };
        }
        !self.resting
    }
}
