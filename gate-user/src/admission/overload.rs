//! Decides whether waiting has become futile.
//!
//! A refusal hurts, and in its first second a burst of patient clients looks like a storm. So new
//! connections are shed only once clients are seen to give up, or the backlog cannot be cleared.

use std::time::{Duration, Instant};

use gate_common::{slots::Lane, table::MAX_WAITERS_IN_LANE};

use super::{limit::AT_REST, signal::Load};

/// Arrivals beyond this many times those served count towards a surge. Chance seldom takes a load
/// that the database can carry so far.
const OUTRUN: f64 = 1.5;
/// Such arrivals, as a share of the limit at rest: those that make a surge, and the most that are
/// remembered.
const SURGE_FROM: f64 = 0.75;
const MAX_EXCESS: f64 = 2.0;
/// A surge is over after this many ticks with no arrival.
const QUIET_TICKS: u32 = 3;
/// So many clients must have given up lately, and so large a share of those that were served.
const MIN_LEAVERS: f64 = 2.5;
const MIN_LEAVING_SHARE: f64 = 0.1;
/// What a tick leaves of recent counts: about a second's worth.
const FADE: f64 = 0.9;
/// The pace of service is taken over some three seconds, and trusted after this much of them.
const PACE_FADE: f64 = 0.97;
const MIN_PACE_SPAN: Duration = Duration::from_millis(400);
/// With so many after one more tick, the table is about to overflow, which would let everybody in.
const MAX_WAITERS: u32 = MAX_WAITERS_IN_LANE * 3 / 4;
/// An overload is over this long after the last drop if a slot stands free, and in any case after
/// the longer time.
const OVER_WHEN_FREE: Duration = Duration::from_millis(600);
const OVER_ANYWAY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Calm,
    /// New connections outrun the database. It may be a burst or a storm, so nobody is shed, and
    /// the newest go first to keep answers fresh.
    Surge,
    /// Waiting is futile.
    Overload,
}

/// New connections during one tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrivals {
    pub offered: u64,
    /// Those beside them that the kernel side turned away.
    pub rejected: u64,
    pub established: u64,
    /// Those whose clients gave up unanswered.
    pub left: u64,
    /// Those that found no slot and got in, because they cannot be parked or the gate observes.
    pub unparked: u64,
    /// At its end: those that wait, and those that the database works for.
    pub waiters: u32,
    pub in_service: u32,
}

#[derive(Debug, Default)]
pub struct Overload {
    surging: bool,
    /// Set while overloaded.
    last_drop: Option<Instant>,
    in_service: u32,
    excess: f64,
    quiet_ticks: u32,
    last_offered: u64,
    /// Per tick, lately.
    offered: f64,
    served: f64,
    left: f64,
    unparked: f64,
    /// Since there has been a backlog: those served, and the seconds of full CPUs that they took.
    pace: (f64, f64),
}

impl Overload {
    pub fn state(&self) -> State {
        match self {
            Self { last_drop: Some(_), .. } => State::Overload,
            Self { surging: true, .. } => State::Surge,
            _ => State::Calm,
        }
    }

    /// Arrivals per second beyond those that are served.
    pub fn excess_rate(&self) -> f64 {
        (self.offered - self.served).max(0.0) * (1.0 - FADE) / super::TICK.as_secs_f64()
    }

    /// True if waiting is futile. Under a `fixed` limit it can be, although the CPUs have room.
    pub fn update(&mut self, seen: Arrivals, load: &Load, fixed: Option<u32>) -> bool {
        let before = std::mem::replace(&mut self.in_service, seen.in_service);
        // Idle newcomers that ask again are back in service, which undoes nothing that was done.
        let served = (seen.established + u64::from(before)).saturating_sub(seen.in_service.into());
        let served = served as f64;
        self.offered = FADE * self.offered + seen.offered as f64;
        self.served = FADE * self.served + served;
        self.left = FADE * self.left + seen.left as f64;

        let width = fixed.map_or(AT_REST * load.cpus.max(1.0), f64::from);
        self.unparked = PACE_FADE * self.unparked + seen.unparked as f64;
        let intruders = (f64::from(seen.in_service) - width).clamp(0.0, self.unparked);
        let backlog = f64::from(seen.waiters) + intruders;
        let is_full = fixed.is_some() || load.is_full();
        self.excess =
            (self.excess + seen.offered as f64 - OUTRUN * served).clamp(0.0, MAX_EXCESS * width);
        self.quiet_ticks = if seen.offered == 0 { self.quiet_ticks + 1 } else { 0 };
        if self.quiet_ticks >= QUIET_TICKS {
            self.excess = 0.0;
        }
        self.surging |= is_full && self.excess >= SURGE_FROM * width;
        self.surging &= backlog > 0.0 && self.excess > 0.0;

        let busy = if is_full { 1.0 } else { load.runnable() / load.cpus };
        let (done, seconds) = self.pace;
        self.pace = if backlog > 0.0 {
            (PACE_FADE * done + served, PACE_FADE * seconds + busy * load.elapsed.as_secs_f64())
        } else {
            (0.0, 0.0)
        };
        let next_offered =
            std::mem::replace(&mut self.last_offered, seen.offered).min(seen.offered);
        let clients_leave = self.left >= MIN_LEAVERS.max(MIN_LEAVING_SHARE * self.served);
        is_full
            && (clients_leave
                || self.cannot_clear(backlog, intruders)
                || u64::from(seen.waiters) + next_offered > MAX_WAITERS.into())
    }

    /// It errs towards patience: those that were let in are taken to be about to finish.
    fn cannot_clear(&self, backlog: f64, intruders: f64) -> bool {
        let (done, seconds) = self.pace;
        let done = (done + f64::from(self.in_service) - intruders).max(1.0);
        let longest_wait = Lane::Newcomers.longest_wait().duration();
        seconds >= MIN_PACE_SPAN.as_secs_f64()
            && backlog * seconds / done > longest_wait.as_secs_f64()
    }

    /// Starts the overload, or prolongs it.
    pub fn dropping(&mut self, now: Instant) {
        self.last_drop = Some(now);
    }

    pub fn end_if_over(&mut self, slot_is_free: bool, now: Instant) {
        let quiet = if slot_is_free { OVER_WHEN_FREE } else { OVER_ANYWAY };
        if self.last_drop.is_some_and(|last| now - last >= quiet) {
            self.end();
        }
    }

    pub fn end(&mut self) {
        // What this overload showed must not count against the next burst.
        if self.last_drop.is_some() {
            *self = Self { in_service: self.in_service, ..Self::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::TICK;

    #[test]
    fn a_new_pool_that_sets_to_work_does_not_make_waiting_seem_futile() {
        let load = Load { ran: TICK, waited: 15 * TICK, ..Load::idle(1.0) };
        let mut overload = Overload::default();
        // Its 16 connections were idle before the first tick. Five more arrive in each.
        for tick in 1..=15 {
            let seen =
                Arrivals { offered: 5, waiters: 5 * tick, in_service: 16, ..Arrivals::default() };
            assert!(!overload.update(seen, &load, None), "at tick {tick}");
        }
    }
}
