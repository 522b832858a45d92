//! A wait that doubles each time, up to a bound.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    max: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, max: Duration) -> Self {
        Self { first, max, next: first }
    }

    pub fn take(&mut self) -> Duration {
        let wait = self.next;
        self.next = (2 * wait).min(self.max);
        wait
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
