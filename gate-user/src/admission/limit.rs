//! The one law: while anybody waits, scale the limit by the tasks that are wanted over those that
//! there are. Holders that sleep need no CPU, so they count on both sides.

use std::time::Duration;

/// Per CPU: the limit while nobody waits. A crowd of this size is still answered in time at a
/// storm's onset, and a load that the database can carry seldom fills it.
pub const AT_REST: f64 = 16.0;
/// Per CPU: the runnable tasks that are wanted while waiting gains nothing, since the same work is
/// done either way, and nobody knows which of it is short.
pub const LOOSE: f64 = 32.0;
/// The runnable tasks beyond one per CPU that are wanted when waiting does pay: one to take over
/// while a slot changes hands, for most of the time. More would only make answers later.
const SPARE: f64 = 0.75;
/// Per CPU: those that are wanted in a convoy. Its transactions leave their CPUs at each statement,
/// and grants are cheaper in batches.
const CONVOY: f64 = 3.0;
/// Beside busy tasks that need no slot, holders may have this share of the CPUs. While waiting gains
/// nothing, it must not make them much slower than they would be with all of it.
const FAIR_SHARE: f64 = 0.5;
const LOOSE_SHARE: f64 = 0.85;
/// The least and the most that one step scales the limit by.
const MAX_CUT: f64 = 0.5;
const MAX_RAISE: f64 = 8.0;
/// Grants to holders that sleep are spaced this much closer than evenly, to catch up after a lull.
const SPACING: f64 = 0.9;
/// A step waits for the slots to turn over, but for no more ticks than this.
const MAX_TICKS_PER_STEP: u32 = 10;
/// The share of the way back to rest that a quiet tick goes.
const RETURN: f64 = 0.125;
/// Half of what a lane has records for.
const CEILING: f64 = 8192.0;

/// Why anybody is made to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aim {
    /// Only so that a storm's onset finds the database with a crowd that it can still serve.
    Loose,
    /// The same, while this may be that onset.
    Wary,
    /// So that fewer transactions queue for each other's locks.
    Convoy,
    /// So that answers are as prompt as they can be while the CPUs are full.
    Tight,
}

/// How the limit was used during a tick.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub cpus: f64,
    pub runnable: f64,
    /// In all lanes that the limit is for.
    pub holders: u32,
    /// Newcomers that work on past their lease.
    pub lapsed: u32,
    /// Slots that were freed.
    pub turnover: u64,
    /// Holds that ended because their work was done, and their time in all.
    pub finished: u64,
    pub held: Duration,
    /// Somebody was waiting for a good part of it.
    pub waiting: bool,
    /// More hold a slot than would be let in now: the last cut has not taken effect.
    pub over_limit: bool,
}

/// The runnable tasks that need no slot, such as a busy pool's.
#[derive(Debug, Default)]
pub struct Bystanders {
    mean: f64,
    /// Holders and lapsed newcomers, at the last tick.
    in_service: u32,
}

impl Bystanders {
    /// The weight of one tick.
    const SMOOTHING: f64 = 0.3;
    /// Of all runnable tasks. A storm's own forks and exits make up less.
    const CROWD: f64 = 0.2;

    pub fn update(&mut self, usage: &Usage) {
        // The runnable tasks are a mean over the tick, in which holders may have left.
        let in_service = usage.holders + usage.lapsed;
        let most = std::mem::replace(&mut self.in_service, in_service).max(in_service);
        self.mean += ((usage.runnable - f64::from(most)).max(0.0) - self.mean) * Self::SMOOTHING;
    }

    /// Whether they fill the CPUs by themselves. A low limit then makes nobody's answer prompt. It
    /// only takes the newcomers' share away.
    pub fn crowd(&self, usage: &Usage) -> bool {
        self.mean > usage.cpus.max(Self::CROWD * usage.runnable)
    }
}

#[derive(Debug)]
pub struct Law {
    limit: f64,
    cpus: f64,
    aim: Aim,
    /// How long each holder lately slept.
    sleep: Duration,
    step: Step,
}

/// Sums over the ticks since the last step.
#[derive(Debug, Default)]
struct Step {
    /// Left out, while those let in since the last step still sleep.
    settling: Duration,
    ticks: u32,
    runnable: f64,
    busy: f64,
    holders: f64,
    lapsed: f64,
    turnover: u64,
    finished: u64,
    held: Duration,
}

impl Law {
    pub fn new(cpus: f64) -> Self {
        Self {
            limit: floor(cpus, Aim::Loose),
            cpus,
            aim: Aim::Loose,
            sleep: Duration::ZERO,
            step: Step::default(),
        }
    }

    pub fn limit(&self) -> u32 {
        self.limit.round() as u32
    }

    /// A convoy is cured by making its transactions wait. New connections have no part in it.
    pub fn limit_for_newcomers(&self) -> u32 {
        let least = if self.aim == Aim::Convoy { floor(self.cpus, Aim::Loose) } else { 0.0 };
        self.limit.max(least).round() as u32
    }

    /// The time between grants. Sleepers that were let in together would wake together, for ever.
    pub fn spacing(&self) -> Duration {
        self.sleep.mul_f64(SPACING / self.limit)
    }

    pub fn update(&mut self, usage: Usage, aim: Aim) {
        let floor = floor(usage.cpus, aim);
        // What was learned for one aim, or on other CPUs, says nothing now.
        let next = if (self.aim, self.cpus) != (aim, usage.cpus) {
            (self.aim, self.cpus) = (aim, usage.cpus);
            self.sleep = Duration::ZERO;
            floor
        } else if !usage.waiting {
            self.limit + (floor - self.limit) * RETURN
        } else if aim == Aim::Tight && usage.over_limit && usage.runnable >= usage.cpus {
            self.limit
        } else {
            let Some(factor) = self.factor(usage) else { return };
            self.limit * if usage.over_limit { factor.max(1.0) } else { factor }
        };
        (self.limit, self.step) = (next.min(CEILING).max(floor), Step::default());
    }

    /// None until the last step has had its effect, and the slots have turned over.
    fn factor(&mut self, usage: Usage) -> Option<f64> {
        let (step, is_tight) = (&mut self.step, self.aim == Aim::Tight);
        if step.settling + super::TICK <= self.sleep {
            step.settling += super::TICK;
            return None;
        }
        step.ticks += 1;
        step.runnable += usage.runnable;
        step.busy += (usage.runnable / usage.cpus).min(1.0);
        step.holders += f64::from(usage.holders);
        step.lapsed += f64::from(usage.lapsed);
        step.turnover += usage.turnover;
        (step.finished, step.held) = (step.finished + usage.finished, step.held + usage.held);
        if is_tight && (step.turnover as f64) < self.limit && step.ticks < MAX_TICKS_PER_STEP {
            return None;
        }
        let [runnable, busy, holders, lapsed] =
            [step.runnable, step.busy, step.holders, step.lapsed]
                .map(|sum| sum / f64::from(step.ticks));
        let asleep = (holders - runnable).max(0.0);
        if is_tight {
            // Both overstate a hold: a step sees few end if they began together, and the first
            // to end may be as old as the overload.
            let span = (super::TICK * step.ticks)
                .div_f64((step.turnover as f64 / holders.max(1.0)).max(1.0));
            let hold = step.held.checked_div(step.finished as u32).map_or(span, |it| it.min(span));
            self.sleep = hold.mul_f64(asleep / holders.max(1.0));
        }
        let own = match self.aim {
            Aim::Loose => LOOSE * usage.cpus,
            Aim::Wary => AT_REST * usage.cpus,
            Aim::Convoy => CONVOY * usage.cpus,
            // Sleepers wake by chance, so there is room for a standard deviation of them.
            Aim::Tight => usage.cpus + SPARE + asleep.sqrt(),
        };
        let share =
            if matches!(self.aim, Aim::Loose | Aim::Wary) { LOOSE_SHARE } else { FAIR_SHARE };
        let wanted = own.max((runnable - holders - lapsed) / (1.0 - share));
        let factor = (wanted + asleep / busy.max(f64::EPSILON)) / (runnable + asleep);
        Some(factor.clamp(MAX_CUT, MAX_RAISE))
    }
}

fn floor(cpus: f64, aim: Aim) -> f64 {
    match aim {
        Aim::Loose | Aim::Wary => AT_REST * cpus.max(1.0),
        Aim::Convoy => CONVOY * cpus.max(1.0),
        Aim::Tight => cpus.ceil() + 1.0,
    }
}
