//! How many CPUs a key would use if none of its statements were refused.

use std::time::Duration;

use gate_common::statements::OLD_AFTER;

use super::{Statement, Usage};

/// Counts fade by this factor a tick, so they cover about a third of a second.
const FADE: f64 = 0.7;
/// A guess at what a pool hides outlasts the two ticks that it takes for the truth to be counted.
const HIDDEN_FADE: f64 = 0.88;
/// So many statements must finish to show what a key costs, or that it is no longer stuck.
const PROOF: f64 = 2.0;
/// A refusal costs the server about a third of this, so it would save little.
const MIN_COST: Duration = Duration::from_micros(250);
/// A read of the catalogs is refused only if it costs this much.
const MIN_CATALOG_COST: Duration = Duration::from_millis(100);
/// A key with nothing running is no longer stuck after this long.
const FORGIVEN_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Demand {
    seconds: f64,
    offered: f64,
    finished: f64,
    cpu: f64,
    /// Its statements are cancelled or grow old, so what they cost is unknown, and great.
    stuck: Option<Stuck>,
    /// In seconds of CPU time. None until it has been shown.
    cost: Option<f64>,
    hidden: f64,
    cpus: f64,
}

#[derive(Default)]
struct Stuck {
    finished: f64,
    absent: Duration,
}

impl Demand {
    /// `running` are the key's statements that want a CPU. While a pool is saturated, each of their
    /// tasks stands for `hidden` CPUs of demand.
    pub fn update(
        &mut self,
        usage: &Usage,
        running: &[&Statement],
        hidden: f64,
        elapsed: Duration,
    ) {
        let fade = |sum: &mut f64, more: f64| *sum = *sum * FADE + more;
        fade(&mut self.seconds, elapsed.as_secs_f64());
        fade(&mut self.offered, usage.offered as f64);
        fade(&mut self.finished, usage.finished as f64);
        fade(&mut self.cpu, usage.cpu.as_secs_f64());

        let old = OLD_AFTER.duration();
        if let Some(stuck) = &mut self.stuck {
            stuck.finished += usage.finished as f64;
            stuck.absent = if running.is_empty() { stuck.absent + elapsed } else { Duration::ZERO };
            self.stuck.take_if(|stuck| stuck.finished >= PROOF || stuck.absent > FORGIVEN_AFTER);
        }
        if running.iter().any(|it| it.is_abandoned || (old..old + elapsed).contains(&it.age)) {
            self.blame();
        }

        // Old statements are left out, so that a cure is noticed while they still run.
        let young = running.iter().filter(|it| it.age < old).map(|it| it.cpu.as_secs_f64());
        let (count, cpu) =
            young.fold((self.finished, self.cpu), |(n, sum), it| (n + 1.0, sum + it));
        if count >= PROOF || self.cost.is_none() && count > 0.0 {
            self.cost = Some(cpu / count);
        }
        let tasks = f64::from(running.iter().map(|it| it.tasks).sum::<u32>());
        self.hidden = (self.hidden * HIDDEN_FADE).max(hidden * tasks);
        let least = if self.is_stuck() { tasks.max(1.0) } else { self.hidden };
        self.cpus = least.max(self.offered / self.seconds * self.cost.unwrap_or(0.0));
    }

    /// One of its statements has been cancelled or abandoned, or has grown old.
    pub fn blame(&mut self) {
        self.stuck = Some(Stuck::default());
    }

    pub fn is_stuck(&self) -> bool {
        self.stuck.is_some()
    }

    /// None if it is not known.
    pub fn cost(&self) -> Option<Duration> {
        self.cost.filter(|_| !self.is_stuck()).map(Duration::from_secs_f64)
    }

    pub fn cpus(&self) -> f64 {
        self.cpus
    }

    pub fn is_worth_refusing(&self, usage: &Usage) -> bool {
        let least = if usage.is_catalog { MIN_CATALOG_COST } else { MIN_COST };
        let is_cheap = self.cost.map_or(usage.is_catalog, |cost| cost < least.as_secs_f64());
        usage.is_refusable && (self.is_stuck() || !is_cheap)
    }
}
