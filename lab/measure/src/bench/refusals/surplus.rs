//! A pool is offered more of one statement than the database can run.

use std::{thread, time::Duration};

use anyhow::Result;
use lab::{
    client::{Arrivals, Connections, RequestKind, Requests},
    services::Kind,
};

use crate::capacity::capacity;
use crate::{
    bad_query::{DEADLINE, ONSET},
    bench::{
        Bench, Case,
        row::{Row, Target, percentile},
    },
    table,
};

/// Half of the capacity is offered for this long, before the overload.
const CALM: Duration = Duration::from_millis(500);

/// With fewer answers in the judged window, one more or less would decide the verdict.
const MIN_ANSWERS: u32 = 40;

#[derive(Clone, Copy)]
struct Plan {
    overload: f64,
    cost: Duration,
    transaction: bool,
    pool: usize,
    impatient: bool,
}

pub fn cases() -> Vec<Case> {
    let mut plans = Vec::new();
    for (overload, millis) in [(3.0, 2), (3.0, 20), (3.0, 100), (10.0, 5), (10.0, 20), (10.0, 100)]
    {
        for transaction in [false, true] {
            let cost = Duration::from_millis(millis);
            plans.extend([16, 64, 256].map(|pool| Plan {
                overload,
                cost,
                transaction,
                pool,
                impatient: false,
            }));
        }
    }
    let cost = Duration::from_millis(20);
    plans.push(Plan { overload: 3.0, cost, transaction: false, pool: 64, impatient: true });
    let case = |server: &str, plan| {
        let Plan { overload, cost, pool, .. } = plan;
        let manner = match plan {
            Plan { impatient: true, .. } => "impatient",
            Plan { transaction: true, .. } => "txn",
            _ => "alone",
        };
        let name = format!("{server}-overload-{overload}x-{cost:?}-{manner}-{pool}");
        Case::new(name, move |bench| measure(bench, plan))
    };
    let on_mariadb = [(10, 16), (10, 64), (20, 256), (100, 64)].map(|(millis, pool)| {
        let cost = Duration::from_millis(millis);
        let plan = Plan { overload: 3.0, cost, transaction: false, pool, impatient: false };
        case("mysql", plan).on([Kind::Mariadb])
    });
    plans.into_iter().map(|plan| case("pool", plan)).chain(on_mariadb).collect()
}

fn measure(bench: &mut Bench, plan: Plan) -> Result<Vec<Row>> {
    let kind = RequestKind::query("query", bench.lab.cpu_query(plan.cost));
    let kind = kind.in_transaction(plan.transaction);
    let window = bench.window(ONSET, (MIN_ANSWERS * plan.cost).as_millis().max(2000) as u64);
    let mut rounds = Vec::new();
    for _ in 0..bench.rounds(1) {
        let capacity = bench.without_gate(|lab| capacity(lab, &kind))?;
        let report = bench.refusing(|lab| {
            let pool = Connections::pool(&lab.clients, lab.destination(), plan.pool)?;
            let offer = |times: f64, span| {
                let arrivals = Arrivals::steady(times * capacity, span);
                let requests = Requests::new(arrivals, [kind.clone()], DEADLINE);
                if plan.impatient { requests.impatient() } else { requests }.start(&pool)
            };
            let _calm = offer(0.5, CALM);
            thread::sleep(CALM);
            let overload = offer(plan.overload, window.end);
            // A backlog may take minutes to clear, and adds nothing to the goodput.
            thread::sleep(overload.remaining());
            Ok(overload.abandon())
        })?;
        if bench.options.log {
            table::print_series(&report, window.end);
        }
        table::print_messages("dbweir", &report.total().errors);
        rounds.push((capacity, report));
    }
    let goodput = rounds.iter().map(|(capacity, it)| (*capacity, it.goodput(window.clone())));
    let failed = rounds.iter().map(|(_, it)| it.total().failed() as f64);
    let p99 =
        rounds.iter().map(|(_, it)| percentile(&it.summary(window.clone()).answer_latency, 99));
    // MariaDB's statements have begun by the time that they are stopped.
    let least = if bench.lab.services.is_empty() { 0.9 } else { 0.85 };
    Ok(vec![
        Row::ratio("goodput, /s", goodput, Target::AtLeast(least)),
        Row::absolute("broken connections and other errors", failed, Target::AtMost(0.0)),
        Row::absolute("answer p99, ms", p99, Target::None),
    ])
}
