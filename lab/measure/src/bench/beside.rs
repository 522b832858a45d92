//! A point select beside a neighbour's load, which the gate must never make it wait behind.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load, Pool, Step, Summary},
    pgbench::{self, ACCOUNTS_PER_SCALE},
    stats::Latencies,
};

use super::{
    Bench, Case, Pair, WARM_UP,
    row::{Row, Target, percentile},
};
use crate::storm;

const SECONDS: u64 = 4;
const NO_SLOWER: Target = Target::AtMost(1.0);

/// Few enough that the probes add little load of their own.
const NEW_PER_SECOND: f64 = 20.0;
const OLD_PAUSE: Duration = Duration::from_millis(10);

type Neighbour = fn(&Lab) -> Result<Vec<Pool>>;

pub fn cases() -> Vec<Case> {
    let neighbours: [(&str, Neighbour); 5] = [
        ("beside-long-queries", long_queries),
        ("beside-sleepers", sleepers),
        ("beside-idle-transactions", idle_transactions),
        ("beside-hot-row", hot_row),
        ("beside-slow-copies", slow_copies),
    ];
    let pooled =
        neighbours.map(|(name, them)| Case::new(name, move |bench| beside_pools(bench, them)));
    pooled.into_iter().chain([Case::new("beside-storm", beside_storm)]).collect()
}

fn query(sql: &str) -> Step {
    Step::Query(sql.into())
}

fn repeating(lab: &Lab, connections: usize, steps: Vec<Step>) -> Result<Pool> {
    Pool::start(lab, connections, move |_| steps.clone())
}

fn long_queries(lab: &Lab) -> Result<Vec<Pool>> {
    Ok(vec![Pool::looping(lab, 12, lab.cpu_query(Duration::from_secs(1)))?])
}

fn with_full_cpu(lab: &Lab, idlers: Pool) -> Result<Vec<Pool>> {
    Ok(vec![idlers, Pool::looping(lab, 16, lab.cpu_query(Duration::from_millis(5)))?])
}

fn sleepers(lab: &Lab) -> Result<Vec<Pool>> {
    with_full_cpu(lab, Pool::looping(lab, 24, "SELECT pg_sleep(1)".into())?)
}

fn idle_transactions(lab: &Lab) -> Result<Vec<Pool>> {
    let idle = Step::Pause(Duration::from_secs(1));
    let steps = vec![query("BEGIN"), query(&point_select(1)), idle, query("COMMIT")];
    with_full_cpu(lab, repeating(lab, 24, steps)?)
}

fn hot_row(lab: &Lab) -> Result<Vec<Pool>> {
    let steps = vec![
        query("BEGIN"),
        query("UPDATE pgbench_branches SET bbalance = bbalance + 1 WHERE bid = 1"),
        query(&lab.cpu_query(Duration::from_millis(2))),
        query("COMMIT"),
    ];
    Ok(vec![repeating(lab, 32, steps)?])
}

fn slow_copies(lab: &Lab) -> Result<Vec<Pool>> {
    let mut steps = vec![query("COPY pgbench_history (delta) FROM STDIN")];
    for line in 0..40 {
        steps.extend([Step::CopyLine(format!("{line}\n")), Step::Pause(Duration::from_millis(50))]);
    }
    steps.push(Step::CopyDone);
    Ok(vec![repeating(lab, 12, steps)?])
}

fn point_select(account: u32) -> String {
    format!("SELECT abalance FROM pgbench_accounts WHERE aid = {account}")
}

/// A connection that is opened before its neighbours.
fn old_connection(lab: &Lab) -> Result<Pool> {
    Pool::start(lab, 1, |rng| {
        vec![Step::Query(point_select(rng.u32(1..=ACCOUNTS_PER_SCALE))), Step::Pause(OLD_PAUSE)]
    })
}

fn old_rows<T>(pairs: &[Pair<T>], old: impl Fn(&T) -> &Latencies) -> Vec<Row> {
    vec![
        Row::compare("old connection p50, ms", pairs, |it| percentile(old(it), 50), NO_SLOWER),
        Row::compare("old connection p99, ms", pairs, |it| percentile(old(it), 99), NO_SLOWER),
    ]
}

struct Probes {
    old: Latencies,
    new: Summary,
}

fn beside_pools(bench: &mut Bench, neighbour: Neighbour) -> Result<Vec<Row>> {
    pgbench::initialize(&bench.lab, 1)?;
    let span = bench.span(SECONDS);
    let pairs = bench.compare(|lab| {
        let old = old_connection(lab)?;
        let neighbours = neighbour(lab)?;
        thread::sleep(WARM_UP);
        let from = Instant::now();
        let new = Load::patient(Arrivals::steady(NEW_PER_SECOND, span), point_select(1));
        let new = new.start(&lab.clients, lab.target()).finish()?.total();
        let old = old.stop_since(from)?;
        neighbours.into_iter().try_for_each(Pool::abandon)?;
        Ok(Probes { old, new })
    })?;
    let new = |percent| move |it: &Probes| percentile(&it.new.answer_latency, percent);
    let unanswered = pairs.iter().map(|pair| pair.with.new.unanswered() as f64);
    let mut rows = old_rows(&pairs, |it| &it.old);
    rows.extend([
        Row::compare("new connection p50, ms", &pairs, new(50), NO_SLOWER),
        Row::compare("new connection p99, ms", &pairs, new(99), NO_SLOWER),
        Row::absolute("new connections unanswered", unanswered, Target::AtMost(0.0)),
    ]);
    Ok(rows)
}

fn beside_storm(bench: &mut Bench) -> Result<Vec<Row>> {
    let storm = storm::USUAL;
    pgbench::initialize(&bench.lab, 1)?;
    let span = bench.span(SECONDS);
    let capacity = storm.capacity(&bench.lab)?;
    let pairs = bench.compare(|lab| {
        let old = old_connection(lab)?;
        let from = Instant::now() + WARM_UP;
        let load = storm.start(lab, capacity, WARM_UP + span);
        thread::sleep(load.remaining());
        old.stop_since(from)
    })?;
    Ok(old_rows(&pairs, |it| it))
}
