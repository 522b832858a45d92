//! Lanes, and the one word per lane that counts its holders and waiters.

use crate::{stats::opaque, time::Nanos, word::Word};

/// A line with slots of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Lane {
    /// New connections, from their SYN through their first requests.
    #[default]
    Newcomers,
    Requests,
    /// Requests of elastic classes, and Redis's slow commands. Each comes by the daemon.
    Elastic,
}

impl Lane {
    pub const COUNT: usize = 3;
    pub const ALL: [Self; Self::COUNT] = [Self::Newcomers, Self::Requests, Self::Elastic];

    pub fn from_bits(bits: u64) -> Self {
        match bits as u8 {
            0 => Self::Newcomers,
            1 => Self::Requests,
            _ => Self::Elastic,
        }
    }

    /// Its place in an array, in a way that the verifier can see is in bounds.
    pub(crate) fn index(self) -> usize {
        opaque(self as usize).min(Self::COUNT - 1)
    }

    /// How long a waiter may wait. Then a new connection is shed, and a request is let in.
    pub const fn longest_wait(self) -> Nanos {
        match self {
            Self::Newcomers => Nanos::millis(10_000),
            _ => Nanos::millis(3_000),
        }
    }
}

/// A lane's holders and waiters at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub holders: u32,
    pub waiters: u32,
}

pub(crate) const HOLDER: u64 = 1;
pub(crate) const WAITER: u64 = 1 << 32;

impl Count {
    fn of(word: u64) -> Self {
        Self { holders: word as u32, waiters: (word >> 32) as u32 }
    }
}

/// One lane's slots. Only [`Table`](crate::table::Table) moves the count.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Slots {
    pub(crate) count: Word,
    width: Word,
}

impl Slots {
    /// The width of a lane in which nobody is to wait.
    pub const OPEN: u32 = u32::MAX;

    pub fn count(&self) -> Count {
        Count::of(self.count.get())
    }

    /// Sets how many may hold a slot before the next one has to wait.
    pub fn set_width(&self, width: u32) {
        self.width.set(width.into());
    }

    pub(crate) fn is_twice_full(&self) -> bool {
        u64::from(self.count().holders) >= 2 * self.width.get()
    }

    fn has_room(&self, count: Count) -> bool {
        u64::from(count.holders) < self.width.get()
    }

    /// Counts one more holder, if a slot is free and nobody waits for it. In an open lane it passes
    /// the waiters, or arrivals that outrun the daemon would keep the line from ever emptying.
    pub(crate) fn try_take(&self) -> bool {
        let open = self.width.get() == u64::from(Self::OPEN);
        let free = |count: Count| open || (count.waiters == 0 && self.has_room(count));
        if !free(self.count()) {
            return false;
        }
        let won = free(Count::of(self.count.add(HOLDER)));
        if !won {
            self.count.sub(HOLDER);
        }
        won
    }

    /// Whether a waiter could be granted a slot now. Whoever makes this true wakes the daemon.
    pub fn can_grant(&self) -> bool {
        let count = self.count();
        count.waiters > 0 && self.has_room(count)
    }
}
