//! When one address is let in for its replica's sake.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

/// How far an attempt may be from when it is due. In a storm of ten times the capacity, each
/// millisecond lets in ten of work.
const EARLY: Duration = Duration::from_millis(5);
const LATE: Duration = Duration::from_millis(15);
/// The first miss teaches the interval. Each further one doubles the window, this often at most.
const MAX_DOUBLINGS: u32 = 3;
/// Held refusals take time to send, and a round trip to be answered.
const BEAT_WINDOW: Duration = Duration::from_millis(40);
/// Anybody can claim to be a replica, so an address is open for one part in this many of the time.
const DUTY: u32 = 100;
/// Unspent open time is kept for this long.
const SAVED: Duration = Duration::from_secs(90);
/// Attempts further apart than this are not retries of each other.
const MAX_INTERVAL: Duration = Duration::from_secs(120);
/// An address that has streamed is a replica's for this long.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// A replica that loses its stream comes back at once, though it may first have to fork.
const FIRST_RETRY_WITHIN: Duration = Duration::from_millis(40);
/// Longer than between the heartbeats of an idle MySQL stream.
const MISSING_AFTER: Duration = Duration::from_secs(45);
const SECOND: Duration = Duration::from_secs(1);

/// A connection that was refused.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    /// When its SYN came.
    pub arrived: Instant,
    pub told: Instant,
}

pub struct Schedule {
    started: Instant,
    streamed: Option<Instant>,
    lost: Option<Instant>,
    last: Option<Attempt>,
    misses: u32,
    windows: Vec<Range<Instant>>,
    /// When the open time that it has had will have been earned.
    earned_at: Instant,
    beat: Beat,
}

/// A MySQL client speaks only once it is greeted, so a replica cannot be picked out. But it retries
/// a whole number of seconds after its refusal. So while one is missing, all refusals are held
/// until the next whole second, and the address is open just after each.
#[derive(Default)]
struct Beat {
    second: u64,
    offered: u32,
    held: u32,
    /// How many more this second's window takes. It follows what the database has been taking, so
    /// that no storm can overload it this way.
    allowance: u32,
    last_held: Option<Instant>,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            started: now,
            streamed: None,
            lost: None,
            last: None,
            misses: 0,
            windows: Vec::new(),
            earned_at: now,
            beat: Beat::default(),
        }
    }

    pub fn last_heard(&self) -> Option<Instant> {
        self.streamed.max(self.last.map(|attempt| attempt.told))
    }

    pub fn streams(&mut self, now: Instant) {
        (self.streamed, self.misses) = (Some(now), 0);
    }

    pub fn loses_stream(&mut self, now: Instant) {
        (self.streamed, self.lost) = (Some(now), Some(now));
        self.open(now..now + FIRST_RETRY_WITHIN, now);
    }

    pub fn refused(&mut self, attempt: Attempt, interval: Duration) {
        let Attempt { arrived, told } = attempt;
        // Some count the interval from the start of an attempt, and some from its end.
        let mut due = vec![arrived + interval, told + interval];
        match self.last.replace(attempt).filter(|last| arrived - last.arrived < MAX_INTERVAL) {
            Some(last) => {
                due.extend([arrived + (arrived - last.arrived), told + (arrived - last.told)]);
                self.misses += 1;
            }
            None => self.misses = 0,
        }
        let scale = 1 << self.misses.saturating_sub(1).min(MAX_DOUBLINGS);
        for due in due {
            self.open(due - EARLY * scale..due + LATE * scale, told);
        }
    }

    /// Only the part that is not open already is paid for.
    fn open(&mut self, mut window: Range<Instant>, now: Instant) {
        self.windows.retain(|window| now < window.end);
        for open in &self.windows {
            if open.contains(&window.start) {
                window.start = open.end;
            } else if open.contains(&window.end) {
                window.end = open.start;
            }
        }
        let earned_at = self.earned_at.max(now) + (window.end - window.start) * DUTY;
        if !window.is_empty() && earned_at <= now + SAVED {
            self.earned_at = earned_at;
            self.windows.push(window);
        }
    }

    pub fn hold_until(&mut self, now: Instant) -> Option<Instant> {
        let silence = now - self.streamed?;
        // The stream that goes on may be another replica's.
        let has_lost_one = self.lost.is_some_and(|lost| now - lost < MAX_INTERVAL);
        if !has_lost_one && !(MISSING_AFTER..REMEMBERED_FOR).contains(&silence) {
            return None;
        }
        self.beat.held += 1;
        self.beat.last_held = Some(now);
        Some(self.started + Duration::from_secs((now - self.started).as_secs()) + SECOND)
    }

    pub fn admits(&mut self, now: Instant) -> bool {
        let (beat, age) = (&mut self.beat, now - self.started);
        if beat.second != age.as_secs() {
            let allowance = 1 + beat.offered.saturating_sub(beat.held) / 2;
            *beat = Beat { second: age.as_secs(), offered: 0, held: 0, allowance, ..*beat };
        }
        beat.offered += 1;
        let is_on_the_beat = age - Duration::from_secs(beat.second) < BEAT_WINDOW
            && beat.last_held.is_some_and(|held| now - held < MAX_INTERVAL)
            && beat.allowance > 0;
        beat.allowance -= u32::from(is_on_the_beat);
        is_on_the_beat || self.windows.iter().any(|window| window.contains(&now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Duration = Duration::from_secs(5);

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// How often a replica is refused before it gets in. Each refusal takes a different time.
    fn refusals(next: impl Fn(Attempt) -> Instant) -> usize {
        let mut arrived = Instant::now();
        let mut schedule = Schedule::new(arrived);
        let refusals = [300, 20, 700, 90, 400].into_iter().take_while(|&takes| {
            let is_refused = !schedule.admits(arrived);
            let attempt = Attempt { arrived, told: arrived + ms(takes) };
            schedule.refused(attempt, USUAL);
            arrived = next(attempt);
            is_refused
        });
        refusals.count()
    }

    #[test]
    fn the_usual_interval_is_met_at_once_and_any_other_is_learnt() {
        assert_eq!(refusals(|it| it.arrived + USUAL + ms(10)), 1);
        assert_eq!(refusals(|it| it.told + USUAL + ms(10)), 1);
        assert_eq!(refusals(|it| it.arrived + ms(30_000)), 2);
        assert_eq!(refusals(|it| it.told + ms(1_234)), 2);
    }

    #[test]
    fn a_stream_opens_nothing_until_it_ends() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        schedule.streams(start);
        assert!((0..5000).all(|millis| !schedule.admits(start + ms(millis))));
        schedule.loses_stream(start + ms(5000));
        assert!(schedule.admits(start + ms(5010)) && !schedule.admits(start + ms(5100)));
    }

    #[test]
    fn a_storm_that_claims_to_replicate_is_still_shed() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let admitted = (0..200_000).filter(|&millis| {
            let now = start + ms(millis);
            schedule.refused(Attempt { arrived: now, told: now }, USUAL);
            schedule.admits(now)
        });
        assert!(admitted.count() < 3000);
        assert!(schedule.windows.len() < 1000);
    }

    #[test]
    fn a_held_refusal_brings_the_retry_into_a_window_that_no_storm_can_flood() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        schedule.streams(start);
        assert_eq!(schedule.hold_until(start), None);
        schedule.loses_stream(start);
        let retry = schedule.hold_until(start + ms(345)).unwrap() + ms(60_002);
        // Two come each millisecond, and the gate itself admits 40 a second.
        let mut extra = 0;
        for step in 1000..130_000 {
            let now = start + ms(step / 2);
            if schedule.admits(now) {
                extra += 1;
            } else {
                assert_ne!(now, retry);
                if step % 50 != 49 {
                    schedule.hold_until(now);
                }
            }
        }
        assert!(extra < 42 * 65, "{extra}");
        assert_eq!(schedule.hold_until(start + REMEMBERED_FOR), None);
    }
}
