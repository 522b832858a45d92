//! Keeps slow commands from starving the others, on a server that runs one command at a time.
//!
//! Slow ones take turns. After each, the others have the server for as long as it did, unless they
//! fall quiet first. So slow commands lose nothing alone, and at most half of their speed.

use std::time::Duration;

/// Turns begin when slow commands take this share of the serving thread, and end below the other.
const STARVING: f64 = 0.6;
const FED: f64 = 0.2;
/// The weight of one tick in that share.
const SMOOTHING: f64 = 0.3;
/// Turns end when no other command has come for this long.
const OTHERS_STAY: Duration = Duration::from_secs(2);
/// The others are quiet after this part of the last turn, which is what a gap can waste. That is
/// more than a round trip within a data centre.
const QUIET_PART: u32 = 10;
const MAX_QUIET: Duration = Duration::from_millis(5);
/// A client is expected back for so many turns. One that asks just as a turn begins has its reply
/// only after that turn, or the next.
const EXPECTED_FOR_TURNS: u32 = 3;
/// Gaps must not add up to the longest wait, after which a command is let in anyway.
const MAX_GAP: Duration = Duration::from_millis(250);

/// Watching costs each request a fraction of a microsecond. It goes on while the thread is this busy
/// with requests that take this long on average, and for a while after. Otherwise one tick in so
/// many is watched, for `top`.
const BUSY: f64 = 0.5;
const COSTLY_REQUEST: Duration = Duration::from_micros(100);
const LINGER: Duration = Duration::from_secs(2);
pub const SAMPLE_EVERY: u32 = 10;
/// What a tick leaves of the counts of a command's runs.
const FADE: f64 = 0.9;

/// One tick of the serving thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub elapsed: Duration,
    pub ran: Duration,
    pub requests: u64,
    /// These are known only if it was watched: the CPU time of slow commands, and how many
    /// others ran.
    pub slow: Duration,
    pub others: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Watch {
    #[default]
    Off,
    /// For one tick, which stands for [`SAMPLE_EVERY`].
    Sample,
    On,
}

#[derive(Debug, Default)]
pub struct Turns {
    slow_share: f64,
    /// What is left of the watch, and of the time in which other commands are expected.
    watch: Duration,
    others: Duration,
    ticks: u32,
    /// Slow commands would starve the others, if they did not take turns.
    pub are_needed: bool,
}

impl Turns {
    /// Whether or not anybody else is there to be starved.
    pub fn slow_ones_fill_it(&self) -> bool {
        self.are_needed || self.slow_share >= STARVING
    }

    pub fn tick(&mut self, seen: &Observation) -> Watch {
        self.slow_share += SMOOTHING * (seen.slow.div_duration_f64(seen.elapsed) - self.slow_share);
        let renew = |left: Duration, is_seen, span| {
            if is_seen { span } else { left.saturating_sub(seen.elapsed) }
        };
        let is_costly = seen.ran >= seen.elapsed.mul_f64(BUSY)
            && seen.ran >= COSTLY_REQUEST.mul_f64(seen.requests as f64);
        self.watch = renew(self.watch, is_costly || self.slow_share >= FED, LINGER);
        self.others = renew(self.others, seen.others > 0, OTHERS_STAY);
        let least = if self.are_needed { FED } else { STARVING };
        self.are_needed = self.slow_share >= least && !self.others.is_zero();
        self.ticks = (self.ticks + 1) % SAMPLE_EVERY;
        match self.ticks {
            _ if !self.watch.is_zero() => Watch::On,
            0 if seen.requests > 0 => Watch::Sample,
            _ => Watch::Off,
        }
    }
}

/// One client's recent runs of one command.
#[derive(Clone, Copy, Debug, Default)]
pub struct Runs {
    all: f64,
    slow: f64,
}

impl Runs {
    pub fn update(&mut self, all: u64, slow: u64) {
        *self = Self { all: FADE * self.all + all as f64, slow: FADE * self.slow + slow as f64 };
    }

    /// A command that is quick as a rule must not wait behind its slow runs.
    pub fn are_slow(self) -> bool {
        2.0 * self.slow > self.all
    }
}

/// How much longer the next slow command must wait. The last one took `turn`; it ended, and the
/// last other command came, so long ago.
pub fn gap_left(turn: Duration, since_end: Duration, since_other: Duration) -> Duration {
    if since_other > since_end + EXPECTED_FOR_TURNS * turn {
        return Duration::ZERO;
    }
    let quiet = (turn / QUIET_PART).min(MAX_QUIET).saturating_sub(since_end.min(since_other));
    quiet.min(turn.min(MAX_GAP).saturating_sub(since_end))
}

#[cfg(test)]
mod tests {
    use super::{super::TICK, *};

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn after_a_while(turns: &mut Turns, slow: u64, others: u64) -> (Watch, bool) {
        let (elapsed, requests) = (TICK, others + 1);
        let seen = Observation { elapsed, ran: TICK, requests, slow: ms(slow), others };
        let watches = [(); 41].map(|()| turns.tick(&seen));
        (watches[40], turns.are_needed)
    }

    #[test]
    fn turns_are_taken_only_while_slow_commands_would_starve_others() {
        let turns = &mut Turns::default();
        assert_eq!(after_a_while(turns, 0, 10_000), (Watch::Off, false));
        assert_eq!(after_a_while(turns, 100, 0), (Watch::On, false));
        assert_eq!(after_a_while(turns, 40, 100), (Watch::On, true));
        assert_eq!(after_a_while(turns, 0, 10_000), (Watch::Off, false));
        assert_eq!(after_a_while(turns, 40, 100), (Watch::On, false));
    }

    #[test]
    fn a_gap_lasts_as_long_as_the_turn_unless_the_others_fall_quiet() {
        for (since_end, since_other, left) in
            [(0, 130, 0), (0, 81, 4), (3, 33, 1), (4, 34, 0), (20, 1, 3), (39, 0, 1), (40, 0, 0)]
        {
            assert_eq!(gap_left(ms(40), ms(since_end), ms(since_other)), ms(left));
        }
    }
}
