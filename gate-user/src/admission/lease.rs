//! How long a slot counts. Too many holders cost speed, but too few can stall the database.

use std::time::Duration;

use gate_common::slots::Lane;

use super::{Slotted, State, limit::AT_REST};

/// A transaction that has waited this long for its client is not using the CPU that its slot
/// stands for. It is a round trip within a data centre, and a little more.
const CLIENT_NAP: Duration = Duration::from_millis(1);
/// The same for a login, and for a backend that sleeps, which takes a system call to find out.
const NAP: Duration = Duration::from_millis(10);
/// In a storm whose clients pause, newcomers keep their slots through a pause of this length.
/// Otherwise more would log in meanwhile, and all their work would come at once. In any other storm
/// a few idle sessions would only keep everybody out.
const PAUSE: Duration = Duration::from_secs(1);
/// A holder that works on may have this much CPU time, and then several of its lane's usual holds.
const ALLOWANCE: Duration = Duration::from_millis(50);
const USUAL_HOLDS: f64 = 4.0;
const MAX_LEASE: Duration = Duration::from_secs(10);
/// What a tick leaves of the holds before it.
const FADE: f64 = 0.9;

#[derive(Clone, Copy, Debug)]
pub struct Holder {
    pub lane: Lane,
    pub held: Duration,
    /// The time since its connection last carried data.
    pub quiet: Duration,
    /// The server has nothing to do until the client speaks.
    pub awaits_client: bool,
}

/// Why a backend is not on a CPU or a disk, nor waiting for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// It may be waiting for another session, which may be parked.
    Lock,
    /// It waits for its client, on a connection whose replies cannot be read.
    Idle,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lapse {
    /// It is forgotten until its next request.
    Idle,
    /// It runs on, uncounted.
    Expired,
}

#[derive(Debug, Default)]
pub struct Leases {
    /// Holds that ended, and their seconds.
    recent: [(f64, f64); Lane::COUNT],
    stretch: f64,
    /// Newcomers' slots that lapsed lately, and whether in this overload those have outnumbered the
    /// ones that were used to the end.
    lapses: f64,
    clients_pause: bool,
}

impl Leases {
    pub fn update(
        &mut self,
        lanes: &[Slotted; Lane::COUNT],
        stretch: f64,
        cpus: f64,
        state: State,
    ) {
        self.stretch = stretch;
        for ((count, seconds), lane) in self.recent.iter_mut().zip(lanes) {
            (*count, *seconds) =
                (FADE * *count + lane.finished as f64, FADE * *seconds + lane.held.as_secs_f64());
        }
        let newcomers = Lane::Newcomers as usize;
        self.lapses = FADE * self.lapses + lanes[newcomers].lapses as f64;
        // The crowd that calm let in may all lapse at once, for each other's locks.
        self.clients_pause |= self.lapses > self.recent[newcomers].0 + AT_REST * cpus;
        self.clients_pause &= state == State::Overload;
    }

    /// The allowance grows with the crowd, so that lapses cannot feed a collapse before any hold
    /// has finished.
    pub fn lease(&self, lane: Lane) -> Duration {
        let (count, seconds) = self.recent[lane as usize];
        let usual = Duration::from_secs_f64(USUAL_HOLDS * seconds / count.max(1.0));
        (ALLOWANCE.mul_f64(self.stretch.max(2.0)) + usual).min(MAX_LEASE)
    }

    /// A `fixed` limit is for work that the CPUs do not show, so there a holder may sleep.
    /// `sleep` may cost a system call, and is asked only of a quiet holder.
    pub fn judge(
        &self,
        holder: Holder,
        fixed: bool,
        sleep: impl FnOnce() -> Option<Sleep>,
    ) -> Option<Lapse> {
        let may_pause = self.clients_pause && holder.lane == Lane::Newcomers;
        let nap = match holder.lane {
            _ if may_pause => PAUSE,
            Lane::Requests | Lane::Elastic if holder.awaits_client => CLIENT_NAP,
            _ => NAP,
        };
        let is_quiet = holder.quiet >= nap;
        if is_quiet && holder.awaits_client {
            return Some(Lapse::Idle);
        }
        let is_lenient = may_pause || fixed || holder.lane == Lane::Elastic;
        let lease = self.lease(holder.lane) + if is_lenient { PAUSE } else { Duration::ZERO };
        let sleeps = || sleep().is_some_and(|why| why != Sleep::Other || !fixed);
        (holder.held >= lease || (is_quiet && sleeps())).then_some(Lapse::Expired)
    }
}
