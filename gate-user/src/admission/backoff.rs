//! A wait that doubles each time, up to a bound.

use std::{ops::Add, time::Duration};

/// `T` is a time, or a number of ticks.
#[derive(Clone, Copy, Debug)]
pub struct Backoff<T = Duration> {
    first: T,
    max: T,
    next: T,
}

impl<T: Copy + Ord + Add<Output = T>> Backoff<T> {
    pub const fn new(first: T, max: T) -> Self {
        Self { first, max, next: first }
    }

    pub fn take(&mut self) -> T {
        let wait = self.next;
        self.next = (wait + wait).min(self.max);
        wait
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
