//! Puts a gate's snapshot together from the grant thread's report and the table.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use gate_common::{
    origin::ClassId,
    slots::Lane,
    stats::{FailOpen, Histogram, Stats},
    table::Stance,
};

use super::{classes::Class, crowd::HeavyValve, gate::Shared};
use crate::{
    admission::{Gate, Harm},
    snapshot::{ClassSnapshot, Depths, Detail, Distribution, GateSnapshot, Hold},
};

/// What only the grant thread knows.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub parked: [u64; Lane::COUNT],
    pub valve_depth: Depths,
    pub elastic_share: f64,
    pub valves: Vec<HeavyValve>,
    /// By class id, as far as any has been used.
    classes: Vec<ClassReport>,
    lapses: u64,
    valve_overflows: u64,
    limit: u32,
    overloaded: bool,
    database_silent: bool,
    parking_requests: bool,
    breaker: Option<Harm>,
    drop_pace: (u32, Duration),
    cpus: f64,
    cpu_usage: f64,
    stretch: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ClassReport {
    pub parked: u64,
    pub sojourn: Distribution,
}

impl Report {
    pub fn class(&mut self, id: ClassId) -> &mut ClassReport {
        self.classes.resize(self.classes.len().max(id.index() + 1), ClassReport::default());
        &mut self.classes[id.index()]
    }

    pub fn update<T>(&mut self, gate: &Gate<T>, lapses: u64, now: Instant) {
        let load = gate.load();
        (self.cpus, self.cpu_usage, self.stretch) =
            (load.cpus, load.usage().min(1.0), load.stretch());
        self.lapses = lapses;
        self.valve_overflows = Lane::ALL.iter().map(|&lane| gate.queue(lane).merged()).sum();
        self.limit = gate.limit();
        self.overloaded = gate.is_overloaded();
        self.database_silent = gate.is_database_silent();
        self.parking_requests = gate.is_parking_requests(now);
        self.breaker = gate.breaker(now);
        self.drop_pace = gate.drop_pace();
    }

    fn summary(&self, stance: Stance, waiting_connections: u32, waiting_requests: u32) -> String {
        if stance == Stance::ObservingOverload {
            "Only observing, and would be shedding, because more arrive than the database can finish.".into()
        } else if stance == Stance::Observing {
            "Only observing, because the mode says so.".into()
        } else if self.database_silent {
            "Stepping aside, because the database does not accept new connections.".into()
        } else if self.overloaded {
            "Shedding new connections, because more arrive than the database can finish.".into()
        } else if let Some(harm) = self.breaker {
            format!("Parking is paused, because {harm}.")
        } else if waiting_requests > 0 {
            "Pacing requests, because more are ready than there are slots.".into()
        } else if waiting_connections > 0 {
            "Queueing a burst of new connections until slots are free.".into()
        } else {
            "Letting everything in, because there are slots for it.".into()
        }
    }
}

fn label(reason: FailOpen) -> &'static str {
    match reason {
        FailOpen::StaleHeartbeat => "stale_heartbeat",
        FailOpen::RingFull => "ring_full",
        FailOpen::TableFull => "table_full",
        FailOpen::Unreplayable => "unreplayable",
        FailOpen::LongestWait => "longest_wait",
        FailOpen::ReplayMissed => "replay_missed",
        FailOpen::DatabaseSilent => "database_silent",
        FailOpen::TimeWait => "time_wait",
    }
}

impl Shared {
    fn why_unreadable(&self, unreadable: u64) -> String {
        if 2 * self.table.sum(|stats| &stats.unreadable_tls_requests) < unreadable {
            return "the connections use GSS encryption, or their logins are slow".into();
        }
        let trouble = self.tls_unreadable.lock().unwrap().clone();
        format!(
            "the connections use TLS, and {}",
            trouble.as_deref().unwrap_or("their replies did not go through the server's libssl")
        )
    }

    pub fn snapshot(&self) -> GateSnapshot {
        let (report, detached) =
            (self.report.lock().unwrap().clone(), self.detached.lock().unwrap().clone());
        let (table, classes) = (&self.table, self.classes());
        let counts = Lane::ALL.map(|lane| table.slots(lane).count());
        let waiters = counts.iter().map(|count| count.waiters).sum();
        let waiting_connections = counts[Lane::Newcomers as usize].waiters;
        let waiting_requests = waiters - waiting_connections;
        let parked_connections = report.parked[Lane::Newcomers as usize];
        let fail_open = FailOpen::ALL.map(|reason| {
            (label(reason).into(), table.sum(|stats| &stats.fail_open[reason as usize]))
        });
        let fail_open = BTreeMap::from(fail_open);
        let total =
            |histogram: fn(&Stats) -> &Histogram| Distribution::total(table.rows().map(histogram));
        let hold = total(|stats| &stats.hold);
        let longest_hold = Duration::from_nanos(
            table.rows().map(|stats| stats.longest_hold.get()).max().unwrap_or(0),
        );
        let (requests, unreadable) =
            (table.sum(|stats| &stats.requests), table.sum(|stats| &stats.unreadable_requests));
        let class = |class: Class| {
            let index = class.id.index();
            let ClassReport { parked, sojourn } =
                report.classes.get(index).copied().unwrap_or_default();
            let (offered, shed) =
                (table.sum(|stats| &stats.offered[index]), self.refuser.shed(class.id));
            let Class { priority, wait, elastic, .. } = class;
            ClassSnapshot {
                name: class.name.into(),
                priority,
                wait,
                elastic,
                offered,
                shed,
                parked,
                would_wait: table.sum(|stats| &stats.would_wait[index]),
                at_risk: table.sum(|stats| &stats.at_risk[index]),
                sojourn,
            }
        };

        GateSnapshot {
            name: classes.config.name().into(),
            port: self.port,
            mode: classes.config.policy().mode,
            protocol: table.protocol().facts().name.into(),
            attached: detached.is_none(),
            summary: match detached {
                Some(trouble) => format!("Detached, because {trouble}."),
                None => report.summary(table.stance(), waiting_connections, waiting_requests),
            },
            limit: report.limit,
            holders: counts.iter().map(|count| count.holders).sum(),
            waiters,
            waiting_connections,
            waiting_requests,
            overloaded: report.overloaded,
            parking_requests: report.parking_requests && table.stance() == Stance::Enforcing,
            breaker: report.breaker.map(|harm| harm.to_string()),
            offered: table.sum_classes(|stats| &stats.offered),
            would_wait: table.sum_classes(|stats| &stats.would_wait),
            at_risk: table.sum_classes(|stats| &stats.at_risk),
            shed: self.refuser.shed_total(),
            shed_by_reset: self.refuser.resets(),
            requests,
            unreadable_requests: unreadable,
            unreadable_share: (unreadable as f64 / requests.max(1) as f64).min(1.0),
            unreadable_reason: (unreadable > 0).then(|| self.why_unreadable(unreadable)),
            tls_probe_resting: table.is_probe_resting(),
            parked_connections,
            parked_requests: report.parked.iter().sum::<u64>() - parked_connections,
            cancels_forwarded: self.refuser.cancels_forwarded(),
            lapses: report.lapses,
            valve_overflows: report.valve_overflows,
            fail_open: fail_open.values().sum(),
            fail_open_by_reason: fail_open,
            hold: Hold {
                p95_seconds: hold.quantile(0.95).min(longest_hold).as_secs_f64(),
                longest_seconds: longest_hold.as_secs_f64(),
            },
            cpus: report.cpus,
            cpu_usage: report.cpu_usage,
            stretch: report.stretch,
            sched_source: self.sched_source,
            elastic_share: classes
                .iter()
                .any(|class| class.elastic)
                .then_some(report.elastic_share),
            classes: classes.iter().map(class).collect(),
            detail: Detail {
                breaker: report.breaker,
                drop_count: report.drop_pace.0,
                drop_interval: report.drop_pace.1,
                valve_depth: report.valve_depth,
                hold,
                sched_latency: total(|stats| &stats.sched_latency),
                accept_sojourn: total(|stats| &stats.accept_sojourn),
            },
        }
    }
}
