//! Everything that the daemon reports. `status`, the log and `/metrics` all read this.

use std::{collections::BTreeMap, net::IpAddr, ops::Add, time::Duration};

use gate_common::{origin::CLASSES, stats::Histogram, time::Nanos, wire::Protocol};
use serde::{Deserialize, Serialize};

use crate::{
    activity::{Activity, Cause, Target},
    admission::{Harm, Mode, Priority, Wait, episodes::pileup::Pileup, headroom::Occupancy},
    config::GateConfig,
    health::{Health, ThrottleRow, UsageRow},
    kernel::sched::Source,
    servers::{Layout, protocol_named},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub version: String,
    /// Of the daemon, in RFC 3339.
    pub started_at: String,
    pub gates: Vec<GateSnapshot>,
    pub overrides: Vec<Override>,
}

/// A tunable that `dbweir set` has made other than the file says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Override {
    pub port: u16,
    pub key: String,
    pub value: String,
    pub configured: String,
}

/// Counts run from the daemon's start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GateSnapshot {
    pub name: String,
    pub port: u16,
    pub protocol: String,
    pub mode: Mode,
    pub attached: bool,
    /// What the gate is doing and why, in one sentence.
    pub summary: String,
    pub limit: u32,
    pub holders: u32,
    pub waiters: u32,
    pub waiting_connections: u32,
    pub waiting_requests: u32,
    pub overloaded: bool,
    pub parking_requests: bool,
    /// Tasks whose CPU weights are lowered, and why none can be, if that is so.
    pub yielding: usize,
    pub cannot_yield: Option<String>,
    pub statements: StatementsSnapshot,
    pub connections: ConnectionsSnapshot,
    pub pileup: Option<Pileup>,
    /// Why parking has stopped, if it has.
    pub breaker: Option<String>,
    pub offered: u64,
    pub shed: u64,
    pub shed_by_reset: u64,
    pub would_wait: u64,
    pub at_risk: u64,
    pub requests: u64,
    pub unreadable_requests: u64,
    pub unreadable_share: f64,
    pub unreadable_reason: Option<String>,
    pub tls_probe_resting: bool,
    pub parked_connections: u64,
    pub parked_requests: u64,
    pub cancels_forwarded: u64,
    pub lapses: u64,
    pub valve_overflows: u64,
    pub fail_open: u64,
    pub fail_open_by_reason: BTreeMap<String, u64>,
    pub hold: Hold,
    pub cpus: f64,
    pub cpu_usage: f64,
    pub stretch: f64,
    pub sched_source: Source,
    pub elastic_share: Option<f64>,
    pub classes: Vec<ClassSnapshot>,
    pub health: Health,
    pub throttles: Vec<ThrottleRow>,
    /// For `/metrics` only.
    #[serde(skip)]
    pub detail: Detail,
}

impl GateSnapshot {
    /// None while it is still to be detected.
    pub fn protocol(&self) -> Option<Protocol> {
        protocol_named(&self.protocol)
    }

    fn runs_sql(&self) -> bool {
        self.protocol().is_some_and(Layout::exists_for)
    }

    pub fn sees_statements(&self) -> bool {
        self.attached
            && (self.runs_sql() || self.protocol() == Some(Protocol::Redis))
            && self.statements.unreadable.is_none()
    }

    pub fn can_refuse_statements(&self) -> bool {
        self.sees_statements() && self.runs_sql() && self.statements.unrefusable.is_none()
    }

    /// How far a count has grown. Counts begin again when a gate does.
    pub fn grown_since(&self, before: &Self, count: fn(&Self) -> u64) -> u64 {
        count(self).saturating_sub(count(before))
    }

    /// A gate that is not running.
    pub fn detached(config: &GateConfig, reason: &str) -> Self {
        Self {
            name: config.name().into(),
            port: config.port(),
            protocol: config.protocol().map_or("unknown", |protocol| protocol.facts().name).into(),
            mode: config.policy().mode,
            summary: format!("Detached, because {reason}."),
            ..Self::default()
        }
    }
}

/// The server's own limit on connections, and how much of it is used.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConnectionsSnapshot {
    /// For ordinary users. Both are None unless the limit is known.
    pub limit: Option<u32>,
    pub in_use: Option<u32>,
    /// Why the limit is not known, for a kind of server that has one.
    pub unknown: Option<String>,
    /// By the gate, to keep the last few for other clients.
    pub refused: u64,
    /// They reached the server when it had none left.
    pub found_none: u64,
    /// The addresses that hold the most, and how many.
    pub holders: Vec<(IpAddr, u32)>,
}

/// What the gate does to statements.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StatementsSnapshot {
    pub shedding: bool,
    pub probing: bool,
    /// For overload, before they started.
    pub refused: u64,
    /// By a throttle, before they started.
    pub throttled: u64,
    /// While they ran, for any reason.
    pub cancelled: u64,
    /// Why they cannot be seen, and why they cannot be refused.
    pub unreadable: Option<String>,
    pub unrefusable: Option<String>,
    /// For overload, by class id.
    #[serde(skip)]
    pub refused_by_class: [u64; CLASSES],
    /// For overload, for a throttle, and because the client had gone.
    #[serde(skip)]
    pub cancelled_by_reason: [u64; 3],
}

impl StatementsSnapshot {
    pub fn record(&mut self, activity: &Activity) {
        (self.shedding, self.probing) = (activity.shedding, activity.probing);
        self.unreadable.clone_from(&activity.unreadable);
        self.unrefusable.clone_from(&activity.unrefusable);
        for it in &activity.refusals {
            *match (it.cancelled, &it.cause) {
                (true, Cause::Overload) => &mut self.cancelled_by_reason[0],
                (true, Cause::Throttle(_)) => &mut self.cancelled_by_reason[1],
                (_, Cause::Abandoned) => &mut self.cancelled_by_reason[2],
                (false, Cause::Overload) => &mut self.refused_by_class[usize::from(it.class)],
                (false, Cause::Throttle(_)) => &mut self.throttled,
            } += it.count;
        }
        self.refused = self.refused_by_class.iter().sum();
        self.cancelled = self.cancelled_by_reason.iter().sum();
    }
}

/// What `top` shows of a gate beside its snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Crowd {
    /// The heaviest first.
    pub valves: Vec<ValveRow>,
    /// The longest first.
    pub holders: Vec<HolderRow>,
    pub sojourn: Totals,
    /// Within each kind, the heaviest first.
    pub usage: Vec<UsageRow>,
    /// Of the present episode.
    pub cause: Option<Target>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ValveRow {
    pub address: IpAddr,
    pub cgroup_id: Option<u64>,
    pub class: String,
    /// Arrivals that had to wait.
    pub per_second: f64,
    pub waiters: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HolderRow {
    /// As the database numbers it.
    pub pid: Option<u32>,
    pub lane: String,
    pub held: Duration,
    pub lapsed: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub count: u64,
    pub sum: Duration,
}

impl Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { count: self.count + other.count, sum: self.sum + other.sum }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClassSnapshot {
    pub name: String,
    pub priority: Priority,
    pub wait: Wait,
    pub elastic: bool,
    pub offered: u64,
    pub shed: u64,
    pub statements_refused: u64,
    pub parked: u64,
    pub would_wait: u64,
    pub at_risk: u64,
    #[serde(skip)]
    pub sojourn: Distribution,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Hold {
    pub p95_seconds: f64,
    pub longest_seconds: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Detail {
    pub breaker: Option<Harm>,
    pub occupancy: Option<Occupancy>,
    pub drop_count: u32,
    pub drop_interval: Duration,
    pub valve_depth: Depths,
    pub hold: Distribution,
    pub sched_latency: Distribution,
    pub accept_sojourn: Distribution,
}

/// Lengths of lines. The buckets end at 0, 1, 3, 7 and so on, and the last has no end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Depths {
    pub counts: [u64; 16],
    pub sum: u64,
}

impl Depths {
    pub fn record(&mut self, depth: usize) {
        self.counts[((usize::BITS - depth.leading_zeros()) as usize).min(15)] += 1;
        self.sum += depth as u64;
    }
}

/// Durations, in the buckets of the kernel side's [`Histogram`].
#[derive(Clone, Copy, Debug)]
pub struct Distribution {
    pub counts: [u64; Histogram::BUCKETS],
    pub sum: Duration,
}

impl Default for Distribution {
    fn default() -> Self {
        Self { counts: [0; _], sum: Duration::ZERO }
    }
}

impl Distribution {
    pub fn total<'h>(histograms: impl Iterator<Item = &'h Histogram>) -> Self {
        let mut total = Self::default();
        for histogram in histograms {
            total
                .counts
                .iter_mut()
                .zip(&histogram.buckets)
                .for_each(|(count, bucket)| *count += bucket.get());
            total.sum += Nanos(histogram.sum.get()).duration();
        }
        total
    }

    pub fn record(&mut self, value: Duration) {
        self.counts[Histogram::bucket(value.into())] += 1;
        self.sum += value;
    }

    /// What has been added to an earlier state of the same distribution.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            counts: std::array::from_fn(|at| self.counts[at] - earlier.counts[at]),
            sum: self.sum - earlier.sum,
        }
    }

    pub fn totals(&self) -> Totals {
        Totals { count: self.count(), sum: self.sum }
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The end of the bucket that holds the quantile, so at most half too high. Zero if empty.
    pub fn quantile(&self, quantile: f64) -> Duration {
        let rank = (quantile * self.count() as f64).ceil() as u64;
        let mut seen = 0;
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank.max(1)
        });
        bucket.map_or(Duration::ZERO, |bucket| Histogram::bound(bucket).duration())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_at_most_half_too_high() {
        let mut distribution = Distribution::default();
        assert_eq!(distribution.quantile(0.95), Duration::ZERO);
        (1..=100).for_each(|millis| distribution.record(Duration::from_millis(millis)));
        assert!((95..=143).contains(&distribution.quantile(0.95).as_millis()));
    }
}
