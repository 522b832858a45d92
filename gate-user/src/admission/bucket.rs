//! A token bucket of CPU time. Work starts if any is left, and the next pays for its overrun.

use std::time::{Duration, Instant};

/// The most that is owed, in seconds of the rate.
const MAX_DEBT: f64 = 30.0;

#[derive(Debug)]
pub struct Bucket {
    /// In CPUs.
    rate: f64,
    /// How long unspent time is kept.
    keeps: Duration,
    /// In CPU seconds.
    balance: f64,
    filled: Instant,
}

impl Bucket {
    pub fn full(rate: f64, keeps: Duration, now: Instant) -> Self {
        Self { rate, keeps, balance: rate * keeps.as_secs_f64(), filled: now }
    }

    pub fn set_rate(&mut self, cpus: f64) {
        self.rate = cpus;
    }

    /// Takes `cpu`, and gives what has been earned since the last call.
    pub fn charge(&mut self, cpu: Duration, now: Instant) {
        let earned = self.rate * (now - std::mem::replace(&mut self.filled, now)).as_secs_f64();
        self.add(earned - cpu.as_secs_f64());
    }

    pub fn spend(&mut self, cpu: Duration) {
        self.add(-cpu.as_secs_f64());
    }

    pub fn refund(&mut self, cpu: Duration) {
        self.add(cpu.as_secs_f64());
    }

    fn add(&mut self, seconds: f64) {
        self.balance = (self.balance + seconds).clamp(-self.rate * MAX_DEBT, self.size());
    }

    /// From 1 when it is full, to under 0 in debt.
    pub fn level(&self) -> f64 {
        self.balance / self.size()
    }

    /// How many may run at once.
    pub fn width(&self) -> u32 {
        if self.balance > 0.0 { self.rate.ceil() as u32 } else { 0 }
    }

    fn size(&self) -> f64 {
        self.rate * self.keeps.as_secs_f64()
    }
}
