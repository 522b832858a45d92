//! Decides whether requests on open connections are parked: only under sustained congestion, and
//! only for as long as those who hold the slots put them to use.

use std::time::{Duration, Instant};

use super::{
    breaker::{Breaker, Harm},
    load::{Load, Pressure},
};

const CONGESTED_TICKS_TO_START: u32 = 3;
const QUIET_TICKS_TO_STOP: u32 = 10;
/// The holders' use of the CPUs is judged after this many ticks in a row with waiters.
const TICKS_TO_JUDGE: u32 = 5;
/// Lanes are wide enough for half of the CPUs, whatever else runs. Far less means sleeping holders.
const LEAST_SHARE: f64 = 0.25;

#[derive(Debug, Default)]
pub struct Pacer {
    parking: bool,
    /// Ticks in a row that speak for changing `parking`.
    streak: u32,
    trial: Trial,
    breaker: Breaker,
}

/// CPU seconds during the present run of ticks with waiters.
#[derive(Debug, Default)]
struct Trial {
    ticks: u32,
    available: f64,
    database: f64,
    holders: f64,
}

impl Pacer {
    pub fn is_parking(&self) -> bool {
        self.parking
    }

    pub fn breaker(&self, now: Instant) -> Option<Harm> {
        self.breaker.open_for(now)
    }

    pub fn update(&mut self, load: &Load, waiting: bool, holders_cpu: Duration, now: Instant) {
        if let Some(harm) = self.judge(load, waiting, holders_cpu) {
            self.breaker.trip(harm, now);
        }
        if self.breaker(now).is_some() {
            (self.parking, self.streak) = (false, 0);
            return;
        }
        let congested = load.pressure() == Pressure::Congested;
        let (change, needed) = if self.parking {
            (!congested && !waiting, QUIET_TICKS_TO_STOP)
        } else {
            (congested, CONGESTED_TICKS_TO_START)
        };
        self.streak = if change { self.streak + 1 } else { 0 };
        if self.streak >= needed {
            (self.parking, self.streak) = (!self.parking, 0);
        }
    }

    fn judge(&mut self, load: &Load, waiting: bool, holders_cpu: Duration) -> Option<Harm> {
        if !(self.parking && waiting) {
            self.trial = Trial::default();
            return None;
        }
        self.trial.ticks += 1;
        self.trial.available += load.elapsed.as_secs_f64() * load.cpus;
        self.trial.database += load.ran.as_secs_f64();
        self.trial.holders += holders_cpu.as_secs_f64();
        if self.trial.ticks < TICKS_TO_JUDGE {
            return None;
        }
        let Trial { available, database, holders, .. } = std::mem::take(&mut self.trial);
        let had_room = database < available / 2.0;
        (holders < LEAST_SHARE * available).then_some(if had_room {
            Harm::WaitingWithRoom
        } else {
            Harm::HoldersIdle
        })
    }
}
