//! Decides whether transactions are parked: only those that queue for each other's locks gain by
//! it, and only a trial shows whether they do.

use super::signal::Load;

/// Ticks that each side of a trial is measured for.
const SPAN: u32 = 3;
/// Parking must get this many times as much done, to begin with.
const MIN_GAIN: f64 = 1.05;
/// It is over after this many ticks in which nobody waited.
const MAX_IDLE_TICKS: u32 = 10;
/// In ticks: the pause after a trial that failed, and how long one that succeeded is believed.
/// Each doubles while the outcome stays the same, up to the last.
const FIRST_PAUSE: u32 = 10;
const FIRST_TERM: u32 = 100;
const MAX_TICKS: u32 = 600;
/// The weight of one tick in the pace that is watched during a term.
const SMOOTHING: f64 = 0.1;

/// What open connections did during a tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub statements: u64,
    /// Backends that sleep in the middle of a statement, at its end.
    pub blocked: u32,
    /// Some request was parked for a good part of it.
    pub waiting: bool,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Paused {
        ticks_left: u32,
    },
    /// `sum` is of the statements per second in each of the ticks.
    Watching {
        ticks: u32,
        sum: f64,
    },
    Trying {
        baseline: f64,
        ticks: u32,
        sum: f64,
    },
    Parking {
        baseline: f64,
        pace: f64,
        ticks_left: u32,
    },
}

const WATCHING: Phase = Phase::Watching { ticks: 0, sum: 0.0 };

#[derive(Debug)]
pub struct Trial {
    phase: Phase,
    idle_ticks: u32,
    pause: u32,
    term: u32,
}

impl Default for Trial {
    fn default() -> Self {
        Self { phase: WATCHING, idle_ticks: 0, pause: FIRST_PAUSE, term: FIRST_TERM }
    }
}

impl Trial {
    pub fn is_parking(&self) -> bool {
        matches!(self.phase, Phase::Trying { .. } | Phase::Parking { .. })
    }

    pub fn update(&mut self, work: Work, load: &Load) {
        let rate = work.statements as f64 / load.elapsed.as_secs_f64();
        let is_convoy = load.is_full() && f64::from(work.blocked) > load.runnable().max(load.cpus);
        self.idle_ticks = if work.waiting || !self.is_parking() { 0 } else { self.idle_ticks + 1 };
        self.phase = match self.phase {
            _ if self.idle_ticks >= MAX_IDLE_TICKS => self.fail(),
            Phase::Paused { ticks_left: 0 } => WATCHING,
            Phase::Paused { ticks_left } => Phase::Paused { ticks_left: ticks_left - 1 },
            Phase::Watching { .. } if !is_convoy => WATCHING,
            Phase::Watching { ticks: SPAN, sum } => {
                Phase::Trying { baseline: (sum + rate) / f64::from(SPAN), ticks: 0, sum: 0.0 }
            }
            // On either side, the first tick is one of change, and is left out.
            Phase::Watching { ticks, sum } => {
                Phase::Watching { ticks: ticks + 1, sum: if ticks == 0 { 0.0 } else { sum + rate } }
            }
            trying @ Phase::Trying { .. } if !work.waiting => trying,
            Phase::Trying { baseline, ticks: SPAN, sum } => {
                self.judge(baseline, (sum + rate) / f64::from(SPAN))
            }
            Phase::Trying { baseline, ticks, sum } => {
                let sum = if ticks == 0 { 0.0 } else { sum + rate };
                Phase::Trying { baseline, ticks: ticks + 1, sum }
            }
            Phase::Parking { baseline, pace, ticks_left } if ticks_left > 0 && pace >= baseline => {
                let pace = pace + (rate - pace) * SMOOTHING;
                Phase::Parking { baseline, pace, ticks_left: ticks_left - 1 }
            }
            Phase::Parking { .. } => WATCHING,
        };
    }

    fn judge(&mut self, baseline: f64, pace: f64) -> Phase {
        if pace < MIN_GAIN * baseline {
            return self.fail();
        }
        let ticks_left = self.term;
        (self.pause, self.term) = (FIRST_PAUSE, (2 * self.term).min(MAX_TICKS));
        Phase::Parking { baseline, pace, ticks_left }
    }

    fn fail(&mut self) -> Phase {
        let ticks_left = self.pause;
        (self.pause, self.term) = ((2 * self.pause).min(MAX_TICKS), FIRST_TERM);
        Phase::Paused { ticks_left }
    }
}
