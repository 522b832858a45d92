//! Who waits, who yields and who is shed. Facts in, decisions out: no I/O, no clock, no unsafe.
//!
//! [`Gate::tick`] takes an [`Observation`] and gives a [`Plan`]. Between ticks, waiters come by
//! [`Gate::arrive`] and leave by [`Gate::advance`].
#![forbid(unsafe_code)]

mod backoff;
mod breaker;
mod bucket;
mod codel;
mod disk;
mod elastic;
pub mod episodes;
mod gate;
pub mod headroom;
mod lease;
mod limit;
mod overload;
mod plan;
mod policy;
mod probing;
mod queue;
mod rejecting;
pub mod share;
mod signal;
#[cfg(test)]
pub(crate) mod tests;
mod trial;
pub mod turns;
mod yielding;

use std::time::Duration;

pub use self::{
    backoff::Backoff,
    breaker::{Handshakes, Harm, Replays},
    bucket::Bucket,
    disk::{Disk, DiskWaits},
    elastic::Share,
    gate::{Gate, Verdict},
    lease::{Holder, Lapse, Sleep},
    overload::{Arrivals, State},
    plan::{Observation, Plan, Slotted},
    policy::{DropMode, Limit, Mode, Policy, Priority, Wait},
    probing::Probing,
    queue::{Queue, Valve, Waiter},
    signal::Load,
    yielding::{Contenders, Tier, Weights},
};

/// How often the gate wants an [`Observation`]: long enough for many turns on a CPU, and short
/// beside a client's patience.
pub const TICK: Duration = Duration::from_millis(100);
