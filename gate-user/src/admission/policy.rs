//! What an operator may choose.

use std::{num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub mode: Mode,
    pub limit: Limit,
    /// The sojourn that CoDel holds, once overloaded.
    pub target: Duration,
    pub drop_mode: DropMode,
    /// CoDel's count climbs to this before its steps drop anybody.
    pub grace_count: NonZeroU32,
    /// Under overload, let in the clients that are least likely to have given up.
    pub newest_first: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            limit: Limit::Auto,
            target: Duration::from_millis(20),
            drop_mode: DropMode::Jump,
            grace_count: NonZeroU32::MIN,
            newest_first: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Auto,
    Fixed(NonZeroU32),
}

impl Limit {
    pub fn fixed(self) -> Option<u32> {
        let Self::Fixed(limit) = self else { return None };
        Some(limit.get())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Count what would have waited, and touch nothing.
    Observe,
}

/// How shedding begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DropMode {
    /// As soon as a queue stands for an interval, one drop at a time.
    Slow,
    /// Once waiting is seen to be futile, at the pace that it calls for.
    Jump,
    /// Whichever comes first.
    Both,
}

/// 0 is the most important, and 100 the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct Priority(u8);

impl Priority {
    pub const LEAST: Self = Self(100);
}

impl Default for Priority {
    fn default() -> Self {
        Self(50)
    }
}

impl TryFrom<i64> for Priority {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        match number {
            0..=100 => Ok(Self(number as u8)),
            _ => Err(format!("priority must be from 0 to 100, not {number}")),
        }
    }
}

impl std::fmt::Display for Priority {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// How a class's new connections wait. Requests are never shed, however their class waits.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    /// Until they are let in or shed.
    #[default]
    Bounded,
    /// Until they are let in.
    Patient,
    /// Not at all: with no slot free, they are shed.
    Nowait,
    /// Not at all: they are let in, and so are their requests.
    Bypass,
}
