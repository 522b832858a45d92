//! The clock that the programs stamp records with.

use std::time::{Duration, Instant};

use gate_common::time::Nanos;
use nix::time::ClockId;

/// One reading of `CLOCK_MONOTONIC`, in the table's terms and in `admission`'s.
#[derive(Clone, Copy)]
pub struct Now {
    pub stamp: Nanos,
    pub instant: Instant,
}

impl Now {
    pub fn read() -> Self {
        let time = ClockId::CLOCK_MONOTONIC.now().expect("Linux has a monotonic clock");
        Self { stamp: Duration::from(time).into(), instant: Instant::now() }
    }

    pub fn since(&self, stamp: Nanos) -> Duration {
        self.stamp.since(stamp).duration()
    }
}

pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has a clock for each thread").into()
}
