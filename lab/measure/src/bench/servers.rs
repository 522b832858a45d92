//! MariaDB, Redis and an HTTP server.

mod redis;
mod sysbench;

use anyhow::Result;
use lab::{Lab, services::Kind};

use super::{
    Bench, Case, Pair, classes,
    row::{Row, Target},
    storms,
};
use crate::storm::{self, Storm};

const STORM: Storm = storm::USUAL;
const STORM_SECONDS: u64 = 10;
const SECONDS: u64 = 3;

pub fn cases() -> Vec<Case> {
    use Kind::{Http, Mariadb, Redis};
    let storm = |bench: &mut Bench| storms::measure(bench, STORM, STORM_SECONDS);
    let mut cases = vec![Case::new("mysql-storm", storm).on([Mariadb])];
    for (name, script, threads) in sysbench::WORKLOADS {
        let measure = move |bench: &mut Bench| sysbench::measure(bench, script, threads);
        cases.push(Case::new(format!("mysql-{name}-{threads}"), measure).on([Mariadb]));
    }
    cases.extend([
        Case::new("mysql-priority", classes::priority).on([Mariadb]),
        Case::new("redis-storm", storm).on([Redis]),
        Case::new("redis-unpipelined", |bench| redis::measure(bench, 1)).on([Redis]),
        Case::new("redis-pipeline-16", |bench| redis::measure(bench, 16)).on([Redis]),
        Case::new("redis-keys-beside-gets", redis::keys_beside_gets).on([Redis]),
        Case::new("redis-keys-alone", redis::keys_alone).on([Redis]),
        Case::new("redis-healthy-snapshots", redis::healthy_with_snapshots).on([Redis]),
        Case::new("redis-healthy-io-threads", redis::healthy_with_io_threads).on([Redis]),
        Case::new("http-storm", storm).on([Http]),
        Case::new("two-gates", two_gates).on([Mariadb, Redis]),
    ]);
    cases
}

/// What a benchmark program reports.
struct Speed {
    per_second: f64,
    p99_millis: f64,
}

fn speed_rows(pairs: &[Pair<Speed>]) -> Vec<Row> {
    vec![
        Row::compare("throughput, /s", pairs, |it| it.per_second, Target::AtLeast(0.95)),
        Row::compare("p99, ms", pairs, |it| it.p99_millis, Target::None),
    ]
}

/// Two servers on one CPU, both stormed. Each one's capacity is measured with the other idle.
fn two_gates(bench: &mut Bench) -> Result<Vec<Row>> {
    // An even split gives each a half, less what the daemon takes.
    const FAIR: Target = Target::AtLeast(0.3);

    let span = bench.span(STORM_SECONDS);
    let window = STORM.window(span)?;
    let capacities = bench.lab.services.iter().map(|it| STORM.capacity_of(&bench.lab, it));
    let capacities = capacities.collect::<Result<Vec<_>>>()?;
    let storm_both = |lab: &Lab| {
        let loads = Vec::from_iter(lab.services.iter().zip(&capacities).map(|(it, &capacity)| {
            let load = STORM.load(it.cpu_query(STORM.cost), capacity, span);
            load.start(&lab.clients, it.destination.clone())
        }));
        loads.into_iter().map(|load| Ok(load.finish()?.goodput(window.clone()))).collect()
    };
    let rounds = (0..bench.rounds(1)).map(|_| bench.with_gate(storm_both));
    let rounds = rounds.collect::<Result<Vec<Vec<_>>>>()?;
    let goodput = |at: usize| Vec::from_iter(rounds.iter().map(|it| (capacities[at], it[at])));
    let together = rounds.iter().map(|it| it[0] / capacities[0] + it[1] / capacities[1]);
    Ok(vec![
        Row::ratio("MariaDB's goodput, /s", goodput(0), FAIR),
        Row::ratio("Redis's goodput, /s", goodput(1), FAIR),
        Row::absolute("both shares of capacity", together, Target::AtLeast(0.8)),
    ])
}
