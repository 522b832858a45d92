//! Elastic work gets the CPU time that the database does not miss.

use std::time::{Duration, Instant};

use super::signal::Load;

const MIN_SHARE: f64 = 0.05;
const MAX_SHARE: f64 = 0.75;
/// Steps per tick. It matters more to get out of the way than to come back.
const UP: f64 = 0.006;
const DOWN: f64 = 0.012;
const TARGET_P99: Duration = Duration::from_millis(1);

/// The controller of elastic work's share of the CPUs.
#[derive(Debug)]
pub struct Share {
    share: f64,
    /// Smoothed, since one tick has too few samples for a p99, and work comes in lumps.
    p99: f64,
    used: f64,
}

impl Default for Share {
    fn default() -> Self {
        Self { share: MIN_SHARE, p99: 0.0, used: 0.0 }
    }
}

impl Share {
    pub fn get(&self) -> f64 {
        self.share
    }

    /// `p99` is that of the database's scheduler latency, and `used` the elastic work's CPU time.
    pub fn update(&mut self, load: &Load, p99: Duration, used: Duration) {
        let available = load.elapsed.mul_f64(load.cpus);
        let p99 = if load.waited < available / 50 {
            // The few wake-ups of an idle database would each be the p99.
            Duration::ZERO
        } else if load.waited > available / 5 {
            // Many prompt wake-ups can hide a few long waits.
            2 * TARGET_P99
        } else {
            p99.min(2 * TARGET_P99)
        };
        self.p99 += (p99.as_secs_f64() - self.p99) / 3.0;
        self.used += (used.div_duration_f64(available) - self.used) / 10.0;
        if self.p99 > TARGET_P99.as_secs_f64() {
            self.share = (self.share - DOWN).max(MIN_SHARE);
        } else if self.used >= self.share / 2.0 {
            self.share = (self.share + UP).min(MAX_SHARE);
        }
    }
}

/// CPU time for elastic requests. A request starts if any is left, and the next pays for its overrun.
#[derive(Debug)]
pub struct Bucket {
    /// CPU seconds per second, and in hand.
    rate: f64,
    balance: f64,
    filled: Instant,
}

impl Bucket {
    /// In seconds of the rate: the most that is saved up, and the most that is owed.
    const SAVED: f64 = 0.1;
    const OWED: f64 = 30.0;

    pub fn new(cpus: f64, now: Instant) -> Self {
        Self { rate: MIN_SHARE * cpus, balance: MIN_SHARE * cpus * Self::SAVED, filled: now }
    }

    pub fn set_rate(&mut self, cpus: f64) {
        self.rate = cpus;
    }

    pub fn charge(&mut self, cpu: Duration, now: Instant) {
        let balance =
            self.balance + self.rate * (now - self.filled).as_secs_f64() - cpu.as_secs_f64();
        self.balance = balance.clamp(-self.rate * Self::OWED, self.rate * Self::SAVED);
        self.filled = now;
    }

    /// How many elastic requests may run at once.
    pub fn width(&self) -> u32 {
        if self.balance > 0.0 { self.rate.ceil() as u32 } else { 0 }
    }
}
