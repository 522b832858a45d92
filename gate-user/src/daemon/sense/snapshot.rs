//! Puts a gate's snapshot together from the grant thread's report and the table.

use std::{collections::BTreeMap, time::Duration};

use gate_common::{
    slots::Lane,
    stats::{FailOpen, Histogram, Stats},
    table::{Pacing, Stance},
};

use crate::{
    admission::{Plan, State, headroom::Occupancy},
    daemon::{
        act::refuser::RefuserHandle,
        classes::Class,
        state::{ClassReport, GateState},
    },
    kernel::clock::Now,
    snapshot::{ClassSnapshot, ConnectionsSnapshot, Detail, Distribution, GateSnapshot, Hold},
};

const STALE: &str = "Letting everything in, because one of the daemon's threads is stuck.";
const SHEDDING_STATEMENTS: &str =
    "Refusing the heaviest statements, because more arrive than the database can finish.";

fn summary(
    plan: &Plan,
    waiting_connections: u32,
    waiting_requests: u32,
    yielding: usize,
) -> String {
    if plan.stance == Stance::ObservingOverload {
        "Only observing, and would be shedding, because more arrive than the database can finish."
            .into()
    } else if plan.stance == Stance::Observing {
        "Only observing, because the mode says so.".into()
    } else if plan.database_silent {
        "Stepping aside, because the database does not accept new connections.".into()
    } else if plan.state == State::Overload {
        "Shedding new connections, because more arrive than the database can finish.".into()
    } else if let Some(harm) = plan.breaker {
        format!("Parking is paused, because {harm}.")
    } else if waiting_requests > 0 {
        "Pacing requests, because more are ready than there are slots.".into()
    } else if waiting_connections > 0 {
        "Queueing a burst of new connections until slots are free.".into()
    } else if yielding > 0 {
        "Making long and less important statements yield, because the CPUs are full.".into()
    } else {
        "Letting everything in, because there are slots for it.".into()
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

fn why_unreadable(state: &GateState, unreadable: u64) -> String {
    if 2 * state.table.sum(|stats| &stats.unreadable_tls_requests) < unreadable {
        return "the connections use GSS encryption, or their logins are slow".into();
    }
    let trouble = state.tls_unreadable.lock().unwrap().clone();
    format!(
        "the connections use TLS, and {}",
        trouble.as_deref().unwrap_or("their replies did not go through the server's libssl")
    )
}

fn connections(
    occupancy: Option<&Occupancy>,
    state: &GateState,
    refuser: &RefuserHandle,
) -> ConnectionsSnapshot {
    const MAX_HOLDERS: usize = 3;
    ConnectionsSnapshot {
        limit: occupancy.map(|it| it.limit),
        in_use: occupancy.map(|it| it.in_use),
        unknown: state.limit_unknown.lock().unwrap().clone(),
        refused: refuser.shed_for_headroom(),
        found_none: occupancy.map_or(0, |it| it.found_none),
        holders: occupancy.iter().flat_map(|it| &*it.holders).take(MAX_HOLDERS).copied().collect(),
    }
}

pub fn of(state: &GateState, refuser: &RefuserHandle) -> GateSnapshot {
    let (report, detached) =
        (state.report.lock().unwrap().clone(), state.detached.lock().unwrap().clone());
    let (table, classes) = (&state.table, state.classes());
    let (plan, yielding) = (&report.plan, state.yielding());
    let statements = state.statements.lock().unwrap().clone();
    let counts = Lane::ALL.map(|lane| table.slots(lane).count());
    let waiters = counts.iter().map(|count| count.waiters).sum();
    let waiting_connections = counts[Lane::Newcomers as usize].waiters;
    let waiting_requests = waiters - waiting_connections;
    let parked_connections = report.parked[Lane::Newcomers as usize];
    let fail_open = FailOpen::ALL
        .map(|reason| (label(reason).into(), table.sum(|stats| &stats.fail_open[reason as usize])));
    let fail_open = BTreeMap::from(fail_open);
    let total =
        |histogram: fn(&Stats) -> &Histogram| Distribution::total(table.rows().map(histogram));
    let hold = total(|stats| &stats.hold);
    let longest_hold =
        Duration::from_nanos(table.rows().map(|stats| stats.longest_hold.get()).max().unwrap_or(0));
    let (requests, unreadable) =
        (table.sum(|stats| &stats.requests), table.sum(|stats| &stats.unreadable_requests));
    let rejected = table.sum_classes(|stats| &stats.rejected);
    let class = |class: Class| {
        let index = class.id.index();
        let ClassReport { parked, sojourn } =
            report.classes.get(index).copied().unwrap_or_default();
        let rejected = table.sum(|stats| &stats.rejected[index]);
        let offered = table.sum(|stats| &stats.offered[index]) + rejected;
        let shed = refuser.shed(class.id) + rejected;
        let Class { priority, wait, elastic, .. } = class;
        ClassSnapshot {
            name: class.name.into(),
            priority,
            wait,
            elastic,
            offered,
            shed,
            statements_refused: statements.refused_by_class[index],
            parked,
            would_wait: table.sum(|stats| &stats.would_wait[index]),
            at_risk: table.sum(|stats| &stats.at_risk[index]),
            sojourn,
        }
    };

    GateSnapshot {
        name: classes.config.name().into(),
        port: state.port,
        mode: classes.config.policy().mode,
        protocol: table.protocol().facts().name.into(),
        attached: detached.is_none(),
        summary: match detached {
            Some(trouble) => format!("Detached, because {trouble}."),
            None if table.is_stale(Now::read().stamp) => STALE.into(),
            None if statements.shedding => SHEDDING_STATEMENTS.into(),
            None => summary(plan, waiting_connections, waiting_requests, yielding),
        },
        limit: plan.limit,
        holders: counts.iter().map(|count| count.holders).sum(),
        waiters,
        waiting_connections,
        waiting_requests,
        overloaded: plan.stance == Stance::Shedding,
        parking_requests: plan.pacing != Pacing::Off && plan.is_enforcing(),
        yielding,
        cannot_yield: state.cannot_yield.lock().unwrap().clone(),
        breaker: plan.breaker.map(|harm| harm.to_string()),
        offered: table.sum_classes(|stats| &stats.offered) + rejected,
        would_wait: table.sum_classes(|stats| &stats.would_wait),
        at_risk: table.sum_classes(|stats| &stats.at_risk),
        shed: refuser.shed_total() + rejected,
        shed_by_reset: refuser.resets() + rejected,
        requests,
        unreadable_requests: unreadable,
        unreadable_share: (unreadable as f64 / requests.max(1) as f64).min(1.0),
        unreadable_reason: (unreadable > 0).then(|| why_unreadable(state, unreadable)),
        tls_probe_resting: table.is_probe_resting(),
        parked_connections,
        parked_requests: report.parked.iter().sum::<u64>() - parked_connections,
        cancels_forwarded: refuser.cancels_forwarded(),
        lapses: table.rows().flat_map(|stats| &stats.lapses).map(|it| it.get()).sum(),
        valve_overflows: report.valve_overflows,
        fail_open: fail_open.values().sum(),
        fail_open_by_reason: fail_open,
        hold: Hold {
            p95_seconds: hold.quantile(0.95).min(longest_hold).as_secs_f64(),
            longest_seconds: longest_hold.as_secs_f64(),
        },
        cpus: plan.load.cpus,
        cpu_usage: plan.load.usage().min(1.0),
        stretch: plan.load.stretch(),
        sched_source: state.sched_source,
        elastic_share: classes.iter().any(|class| class.elastic).then_some(report.elastic_share),
        classes: classes.iter().map(class).collect(),
        statements,
        connections: connections(report.occupancy.as_ref(), state, refuser),
        pileup: state.pileup.lock().unwrap().clone(),
        health: Default::default(),
        throttles: Vec::new(),
        detail: Detail {
            breaker: plan.breaker,
            occupancy: report.occupancy.clone(),
            drop_count: plan.drop_pace.0,
            drop_interval: plan.drop_pace.1,
            valve_depth: report.valve_depth,
            hold,
            sched_latency: total(|stats| &stats.sched_latency),
            accept_sojourn: total(|stats| &stats.accept_sojourn),
        },
    }
}
