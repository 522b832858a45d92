//! One lane's waiters.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::codel::Backlog;

#[derive(Debug)]
pub struct Waiter<T> {
    pub since: Instant,
    pub item: T,
}

#[derive(Debug)]
pub struct Queue<T> {
    waiters: VecDeque<Waiter<T>>,
    /// The time that all waiters together have waited, up to `counted_to`.
    waited: Duration,
    counted_to: Instant,
}

impl<T> Queue<T> {
    pub fn new(now: Instant) -> Self {
        Self { waiters: VecDeque::new(), waited: Duration::ZERO, counted_to: now }
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.waiters.front().map(|waiter| waiter.since)
    }

    pub fn backlog(&self) -> Backlog {
        Backlog { len: self.len(), oldest: self.oldest() }
    }

    pub fn push(&mut self, waiter: Waiter<T>, now: Instant) {
        self.count_waiting(now);
        self.waiters.push_back(waiter);
    }

    pub fn pop(&mut self, now: Instant) -> Option<Waiter<T>> {
        self.count_waiting(now);
        self.waiters.pop_front()
    }

    /// The time that all waiters together have waited since the last call.
    pub fn take_waited(&mut self, now: Instant) -> Duration {
        self.count_waiting(now);
        std::mem::take(&mut self.waited)
    }

    fn count_waiting(&mut self, now: Instant) {
        self.waited += now.duration_since(self.counted_to) * self.len() as u32;
        self.counted_to = now;
    }
}
