//! Elastic work gets the CPU time that the database does not miss.

use std::time::{Duration, Instant};

use super::{Bucket, signal::Load};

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

/// The CPU time for elastic requests, at the least share.
pub fn bucket(cpus: f64, now: Instant) -> Bucket {
    Bucket::full(MIN_SHARE * cpus, super::TICK, now)
}
