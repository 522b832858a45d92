//! CoDel's control law, as Vitess's Snake runs it: it decides *when* to drop, never whom.

use std::time::{Duration, Instant};

use super::policy::{DropMode, Policy};

/// Nothing is dropped from a line this short, so that a freed slot always finds a waiter, and
/// there is a choice of victims.
pub const RESERVE: usize = 4;

/// In targets: CoDel's interval; the sojourn at which a refusal is late, and does not wait for the
/// next step; and that up to which the oldest of a short line may be passed over.
const INTERVAL: u32 = 20;
const LATE: u32 = 3;
const FRESH: f64 = 1.5;

/// The droppable waiters, as CoDel sees them.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub len: usize,
    /// When the oldest began to wait.
    pub oldest: Option<Instant>,
}

#[derive(Debug)]
pub struct Codel {
    target: Duration,
    grace_count: u32,
    mode: DropMode,
    /// The present overload has had its jump.
    jumped: bool,
    count: u32,
    /// When the next step is due. A step drops one waiter, or eases the count.
    next_step: Instant,
}

impl Codel {
    pub fn new(policy: &Policy, now: Instant) -> Self {
        let (target, grace_count, mode) =
            (policy.target, policy.grace_count.get(), policy.drop_mode);
        Self { target, grace_count, mode, jumped: false, count: 1, next_step: now }
    }

    pub fn retune(&mut self, policy: &Policy) {
        let Self { jumped, count, next_step, .. } = *self;
        *self = Self { jumped, count, ..Self::new(policy, next_step) };
    }

    fn interval(&self) -> Duration {
        INTERVAL * self.target
    }

    fn is_armed(&self) -> bool {
        self.mode != DropMode::Jump || self.jumped
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// The time between steps.
    pub fn pace(&self) -> Duration {
        (self.interval() / self.count).max(Duration::from_nanos(1))
    }

    /// Starts at a pace that keeps up with `excess` arrivals per second and clears the backlog
    /// within an interval, if the mode is one that does. Climbing there would take seconds.
    pub fn jump(&mut self, excess: f64, backlog: usize, now: Instant) -> bool {
        let jumps = self.mode != DropMode::Slow && !self.jumped;
        if jumps {
            let count = excess * self.interval().as_secs_f64() + backlog as f64;
            (self.count, self.next_step, self.jumped) = (self.count.max(count as u32), now, true);
        }
        jumps
    }

    /// Called each tick.
    pub fn review(&mut self, overloaded: bool, now: Instant) {
        self.jumped &= overloaded;
        if !self.is_armed() {
            self.rest(now);
        }
    }

    /// Steps that came due while the line was short must not be spent on a waiter who came later.
    pub fn before_arrival(&mut self, backlog: Backlog, at: Instant) {
        if backlog.len <= RESERVE {
            self.rest(at);
        }
    }

    /// Takes the steps that are due, up to the first drop. The caller must then really drop one
    /// waiter: a count that rose without drops would soon make steps due faster than time passes.
    pub fn should_drop(&mut self, backlog: Backlog, now: Instant) -> bool {
        let has_stood = |time| {
            backlog.len > RESERVE && backlog.oldest.is_some_and(|oldest| now >= oldest + time)
        };
        if !(self.is_armed() && has_stood(self.target)) {
            self.rest(now);
        }
        while self.next_step <= now {
            let in_grace = self.count < self.grace_count;
            self.count = self.count.saturating_add(1);
            self.next_step += self.pace();
            if !in_grace {
                return true;
            }
        }
        self.jumped && has_stood(LATE * self.target)
    }

    /// Whether the oldest will be dropped in good time if it is passed over. In a reserve that
    /// turns over slowly, it would only hear its refusal later.
    pub fn turns_over(&self, backlog: Backlog, now: Instant) -> bool {
        backlog.len > RESERVE + 1
            || backlog.oldest.is_some_and(|oldest| now < oldest + self.target.mul_f64(FRESH))
    }

    /// Takes the steps that are due while nothing may be dropped.
    fn rest(&mut self, now: Instant) {
        while self.next_step <= now {
            self.ease(now);
        }
    }

    /// The count is never reset, so a load that comes back finds the pace that it left.
    fn ease(&mut self, now: Instant) {
        if self.count == 1 {
            self.next_step = now + self.interval();
        } else {
            self.count -= (self.count.ilog(3) / 3).max(1);
            self.next_step += self.pace();
        }
    }
}
