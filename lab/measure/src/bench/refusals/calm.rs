//! Below capacity, leave to refuse statements changes nothing.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{
    Lab,
    client::{Application, Arrivals, Client, Connections, Part, RequestKind, Requests},
    pgbench,
};

use crate::capacity::capacity;
use crate::{
    bad_query::DEADLINE,
    bench::{
        Bench, Case, Side,
        row::{Row, Target},
    },
};

const LOAD: f64 = 0.8;
const POOL: usize = 64;

pub fn cases() -> Vec<Case> {
    let calm = [2, 20, 100].map(Duration::from_millis).map(|cost| {
        Case::new(format!("pool-calm-{cost:?}"), move |bench| nothing_refused(bench, cost))
    });
    calm.into_iter().chain([Case::new("pool-calm-select-cost", select_cost)]).collect()
}

fn nothing_refused(bench: &mut Bench, cost: Duration) -> Result<Vec<Row>> {
    let (span, kind) = (bench.span(5), RequestKind::query("query", bench.lab.cpu_query(cost)));
    let mut rounds = Vec::new();
    for round in 0..bench.rounds(1) {
        let per_second = LOAD * bench.without_gate(|lab| capacity(lab, &kind))?;
        let arrivals = Arrivals::Poisson { per_second, span, seed: round.into() };
        rounds.push(bench.refusing(|lab| {
            let pool = Connections::pool(&lab.clients, lab.target(), POOL)?;
            Ok(Requests::new(arrivals, [kind.clone()], DEADLINE).start(&pool).finish()?.total())
        })?);
    }
    let refused = rounds.iter().map(|it| (it.refused() + it.failed()) as f64);
    Ok(vec![
        Row::absolute("refused or failed", refused, Target::AtMost(0.0)),
        Row::absolute("in time, %", rounds.iter().map(|it| it.percent(it.answered)), Target::None),
    ])
}

/// A probe's time counts as the backend's own. The baseline is the gate with default settings.
fn select_cost(bench: &mut Bench) -> Result<Vec<Row>> {
    const CONNECTIONS: usize = 8;
    pgbench::initialize(&bench.lab, 1)?;
    let select =
        RequestKind::query("select", "SELECT abalance FROM pgbench_accounts WHERE aid = 1");
    let run = |lab: &Lab, arrivals| {
        // Prepared, since the same probe costs those the most.
        let requests = Requests { prepared: true, ..Requests::patient(arrivals, [select.clone()]) };
        let part = Part::pooled(CONNECTIONS, requests).through(Client::Pgbench);
        let cgroup = lab.database_cgroup()?;
        let before = cgroup.cpu_time()?;
        let report = Application::default().run(lab, &[part])?.remove(0);
        let it = report.total();
        ensure!(it.unanswered() == 0, "pgbench gave up: {:?}", it.errors);
        let micros = (cgroup.cpu_time()? - before).as_secs_f64() * 1e6;
        Ok((report.throughput(Duration::ZERO), micros / it.answered as f64))
    };
    let flat_out = Arrivals::Looping { clients: CONNECTIONS, span: Duration::from_secs(1) };
    let (capacity, _) = run(&bench.lab, flat_out)?;
    let arrivals = Arrivals::steady(LOAD * capacity, bench.span(2));
    let pairs = bench.pairs(|bench, side| match side {
        Side::Baseline => bench.with_gate(|lab| run(lab, arrivals)),
        Side::Gated => bench.refusing(|lab| run(lab, arrivals)),
    })?;
    // Two runs of the same differ by about this much.
    let same = Target::AtMost(1.03);
    Ok(vec![Row::compare("CPU time against default settings, us", &pairs, |it| it.1, same)])
}
