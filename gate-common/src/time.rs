//! Time as BPF can afford it: one integer, and no division.

use core::time::Duration;

/// A span of time, or a moment as the span since `CLOCK_MONOTONIC` began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Nanos(pub u64);

impl Nanos {
    pub const fn micros(micros: u64) -> Self {
        Self(micros * 1_000)
    }

    pub const fn millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    /// Zero if `earlier` is in fact later, as a stamp from another CPU can be.
    pub const fn since(self, earlier: Self) -> Self {
        Self(self.0.saturating_sub(earlier.0))
    }

    pub const fn duration(self) -> Duration {
        Duration::from_nanos(self.0)
    }
}

impl From<Duration> for Nanos {
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos() as u64)
    }
}
