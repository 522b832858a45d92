//! Tells a pool that is saturated from a queue that chance has made.
//!
//! At 0.8 of capacity a dozen statements pile up every few seconds. But that queue wanders, while
//! an overloaded one climbs until its pool is used up, and then stands still.

use std::collections::VecDeque;

/// Lengths are counted beyond the budget. Chance never keeps a queue this long.
const VAST: f64 = 45.0;
/// No verdict comes sooner. None may come much later where the queue is long: once the wait for a
/// pool reaches its clients' timeout, they hang up on every connection in it.
const MIN_TICKS: usize = 3;
/// A queue stands still or climbs if it falls by no more than this part, or by one.
const JITTER: f64 = 0.06;
/// The lengths of one that stands still must add up to this, so a short one must stand for longer.
const STILL_AREA: f64 = 66.0;
/// One that climbs must do so for so many ticks, in which its lengths add up to so much.
const CLIMBS: [(usize, f64); 2] = [(MIN_TICKS, 100.0), (8, 60.0)];
/// A queue that is less steady must keep this part of its peak, and this length, for so many ticks.
const LASTING_PART: f64 = 0.7;
const LASTING: f64 = 6.0;
const LASTING_TICKS: usize = 30;
/// The probe is attached this many ticks early, so that there are counts when they are needed.
const LEAD_TICKS: usize = 2;
/// A queue that has lately been longer is not at the end of its pool. The memory of that fades by
/// this factor a tick, to half in 14 s.
const RECORD_FADE: f64 = 0.995;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    Calm,
    Suspicious,
    Overloaded,
}

#[derive(Default)]
pub struct Onset {
    /// The newest first.
    lengths: VecDeque<f64>,
    record: f64,
}

impl Onset {
    /// `budget` is how many runnable tasks keep the CPUs full.
    pub fn update(&mut self, runnable: f64, budget: f64) -> Finding {
        self.lengths.truncate(LASTING_TICKS - 1);
        self.lengths.push_front(runnable - budget);
        // One tick's spike sets no record.
        self.record = (self.record * RECORD_FADE).max(self.range(2).0);
        let jitter = (JITTER * runnable).max(1.0);
        if self.is_overloaded(0, jitter) {
            Finding::Overloaded
        } else if self.is_overloaded(LEAD_TICKS, jitter) {
            Finding::Suspicious
        } else {
            Finding::Calm
        }
    }

    /// The least and the greatest of the last lengths.
    fn range(&self, ticks: usize) -> (f64, f64) {
        let padded = self.lengths.iter().copied().chain(std::iter::repeat(0.0)).take(ticks);
        padded.fold((f64::MAX, f64::MIN), |(low, high), it| (low.min(it), high.max(it)))
    }

    /// Whether it will be so if things go on like this for `early` more ticks.
    fn is_overloaded(&self, early: usize, jitter: f64) -> bool {
        let now = self.lengths[0];
        if now <= 0.0 {
            return false;
        }
        let is_vast = self.range(MIN_TICKS - early).0 >= VAST;
        let (low, high) = self.range(LASTING_TICKS - early);
        let is_lasting = low >= LASTING && low >= LASTING_PART * high;

        let (low, high) = self.range(MIN_TICKS.max((STILL_AREA / now) as usize) - early);
        let stands_still = low > 0.0 && high - low <= jitter;
        let climbs = CLIMBS.into_iter().any(|(ticks, area)| {
            let climb = self.lengths.iter().take(ticks - early);
            self.range(ticks - early).0 > 0.0
                && climb.clone().zip(1..).all(|(&it, since)| self.range(since).0 + jitter >= it)
                && climb.sum::<f64>() + early as f64 * now >= area
        });
        is_vast || is_lasting || (stands_still || climbs) && now + jitter >= self.record
    }
}
