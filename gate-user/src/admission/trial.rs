//! Decides whether transactions are parked: only those that queue for each other's locks gain by
//! it, and only a trial shows whether they do.

use super::{Backoff, Load};

/// Ticks that each side of a trial is measured for.
const SPAN: u32 = 3;
/// Parking must get this many times as much done, to begin with.
const MIN_GAIN: f64 = 1.05;
/// It is over after this many ticks in which nobody waited.
const MAX_IDLE_TICKS: u32 = 10;
/// In ticks: the pause after a trial that failed, and how long one that succeeded is believed.
/// Each doubles while the outcome stays the same.
const PAUSE: Backoff<u32> = Backoff::new(10, 600);
const TERM: Backoff<u32> = Backoff::new(100, 600);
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
    Paused { ticks_left: u32 },
    Watching(Side),
    Trying { baseline: f64, side: Side },
    Parking { baseline: f64, pace: f64, ticks_left: u32 },
}

/// The measure of one side of a trial.
#[derive(Clone, Copy, Debug)]
struct Side {
    ticks: u32,
    sum: f64,
}

const UNMEASURED: Side = Side { ticks: 0, sum: 0.0 };
const WATCHING: Phase = Phase::Watching(UNMEASURED);

impl Side {
    /// Gives the mean rate, once that is known. The first tick is one of change, and is left out.
    fn measure(&mut self, rate: f64) -> Option<f64> {
        self.sum += if self.ticks == 0 { 0.0 } else { rate };
        self.ticks += 1;
        (self.ticks > SPAN).then(|| self.sum / f64::from(SPAN))
    }
}

#[derive(Debug)]
pub struct Trial {
    phase: Phase,
    idle_ticks: u32,
    pause: Backoff<u32>,
    term: Backoff<u32>,
}

impl Default for Trial {
    fn default() -> Self {
        Self { phase: WATCHING, idle_ticks: 0, pause: PAUSE, term: TERM }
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
            Phase::Watching(_) if !is_convoy => WATCHING,
            Phase::Watching(mut side) => match side.measure(rate) {
                Some(baseline) => Phase::Trying { baseline, side: UNMEASURED },
                None => Phase::Watching(side),
            },
            trying @ Phase::Trying { .. } if !work.waiting => trying,
            Phase::Trying { baseline, mut side } => match side.measure(rate) {
                Some(pace) if pace < MIN_GAIN * baseline => self.fail(),
                Some(pace) => {
                    self.pause.reset();
                    Phase::Parking { baseline, pace, ticks_left: self.term.take() }
                }
                None => Phase::Trying { baseline, side },
            },
            Phase::Parking { baseline, pace, ticks_left } if ticks_left > 0 && pace >= baseline => {
                let pace = pace + (rate - pace) * SMOOTHING;
                Phase::Parking { baseline, pace, ticks_left: ticks_left - 1 }
            }
            Phase::Parking { .. } => WATCHING,
        };
    }

    fn fail(&mut self) -> Phase {
        self.term.reset();
        Phase::Paused { ticks_left: self.pause.take() }
    }
}
