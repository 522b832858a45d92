//! The gate with default settings, against HAProxy and PgBouncer at their best.

use std::{sync::OnceLock, time::Duration};

use anyhow::Result;
use clap::Args;
use lab::{
    peers::{Peer, Tuning},
    pgbench::{self, Script},
};

use super::{
    Bench, Case, SCALE, WARM_UP,
    front::Front,
    row::{Row, Target},
    workload::{Workload, window},
};
use crate::storm::{self, Storm};

/// What an operator might well choose, with no sweep.
const USUAL_HAPROXY: Front =
    Front::Peer(Peer::Haproxy, Tuning::new(2, Some(Duration::from_millis(100))));

#[derive(Args)]
#[group(id = "tunings")]
pub struct Options {
    /// Skip HAProxy's sweeps, and use this maxconn and queue timeout, such as 2,100ms
    #[arg(long, value_name = "N[,TIME]", value_parser = parse_tuning)]
    haproxy: Option<Tuning>,
    /// Skip PgBouncer's sweeps, and use this pool size and, in storms, this query_wait_timeout
    #[arg(long, value_name = "N[,TIME]", value_parser = parse_tuning)]
    pgbouncer: Option<Tuning>,
}

fn parse_tuning(text: &str) -> Result<Tuning> {
    let (connections, queue) = text.split_once(',').map_or((text, None), |(n, it)| (n, Some(it)));
    let queue = queue.map(humantime::parse_duration).transpose()?;
    Ok(Tuning::new(connections.parse()?, queue))
}

impl Options {
    /// The settings to sweep. With no `queue_millis`, clients wait for as long as it takes.
    fn candidates(&self, peer: Peer, connections: &[u32], queue_millis: &[u64]) -> Vec<Front> {
        let mut queues =
            Vec::from_iter(queue_millis.iter().map(|&it| Some(Duration::from_millis(it))));
        let named = if peer == Peer::Haproxy { self.haproxy } else { self.pgbouncer };
        if let Some(named) = named {
            let queue = named.queue.filter(|_| !queues.is_empty());
            return vec![Front::Peer(peer, Tuning { queue, ..named })];
        }
        if queues.is_empty() {
            queues.push(None);
        }
        let tunings = connections.iter().flat_map(|&connections| {
            queues.iter().map(move |&queue| Tuning::new(connections, queue))
        });
        tunings.map(|tuning| Front::Peer(peer, tuning)).collect()
    }
}

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("peers-storm", storm).with_peers(),
        Case::new("peers-tpcb-64", |bench| tpcb(bench, 64)).with_peers(),
        Case::new("peers-tpcb-256", |bench| tpcb(bench, 256)).with_peers(),
        Case::new("peers-short", short).with_peers(),
    ]
}

/// HAProxy and PgBouncer at their best in the usual storm. One sweep serves all cases.
pub fn best_in_a_storm(bench: &mut Bench, capacity: f64) -> Result<[Front; 2]> {
    static BEST: OnceLock<[Front; 2]> = OnceLock::new();
    if let Some(&known) = BEST.get() {
        return Ok(known);
    }
    // A proxy is steady as soon as its queue is full.
    let glimpse = Workload::Storm { storm: storm::USUAL, capacity, window: window(400, 1400) };
    let mut sweep = |peer, queues: &[u64], rounds| {
        bench.best_of(&bench.options.peers.candidates(peer, &[1, 2, 4], queues), &glimpse, rounds)
    };
    // PgBouncer looks at its timeouts three times a second, so a longer one would answer late.
    let best = [sweep(Peer::Haproxy, &[20, 100, 250], 4)?, sweep(Peer::Pgbouncer, &[20, 100], 2)?];
    Ok(*BEST.get_or_init(|| best))
}

fn storm(bench: &mut Bench) -> Result<Vec<Row>> {
    let capacity = storm::USUAL.capacity(&bench.lab)?;
    let [haproxy, pgbouncer] = best_in_a_storm(bench, capacity)?;
    let window = bench.window(Storm::RECOGNISED, 2500);
    let workload = Workload::Storm { storm: storm::USUAL, capacity, window };
    let [usual, gate, haproxy, pgbouncer] =
        bench.score_in_turns([USUAL_HAPROXY, Front::Gate, haproxy, pgbouncer], &workload, 8)?;
    // The collapse is slow to clear and never in doubt, so one round is enough.
    let nothing = workload.score(bench, Front::Nothing, 0)?;
    let mut rows = vec![
        gate.rate_against(&usual, Target::AtLeast(1.0)),
        gate.p99_against(&usual, Target::AtMost(0.7)),
        gate.rate_against(&haproxy, Target::AtLeast(1.0)),
        gate.p99_against(&haproxy, Target::AtMost(1.1)),
        gate.rate_against(&pgbouncer, Target::None),
        gate.p99_against(&pgbouncer, Target::None),
        Row::absolute("answers/s with no gate", [nothing.per_second], Target::None),
    ];
    for (what, scores) in [
        ("late, timed out or failed, %", gate),
        ("the same with HAProxy at its best", haproxy),
        ("the same with PgBouncer", pgbouncer),
    ] {
        rows.push(Row::absolute(what, scores.each(|it| it.let_down), Target::None));
    }
    Ok(rows)
}

/// HAProxy has no part in this: it limits connections, so it would only lock most of a pool out.
fn tpcb(bench: &mut Bench, connections: usize) -> Result<Vec<Row>> {
    pgbench::initialize(&bench.lab, SCALE)?;
    let pool =
        |window| Workload::Pool { script: Script::Builtin("tpcb-like"), connections, window };
    let sizes = bench.options.peers.candidates(Peer::Pgbouncer, &[1, 2, 4, 8, 16], &[]);
    let pgbouncer = bench.best_of(&sizes, &pool(window(200, 1000)), 4)?;
    // It takes 256 new backends up to three seconds to log in and fill their caches.
    let warm_up = if connections > 64 { 3 * WARM_UP } else { WARM_UP };
    let workload = pool(bench.window(warm_up, 3000));
    let [pgbouncer, gate, nothing] =
        bench.score_in_turns([pgbouncer, Front::Gate, Front::Nothing], &workload, 6)?;
    Ok(vec![
        gate.rate_against(&pgbouncer, Target::AtLeast(1.1)),
        gate.p99_against(&pgbouncer, Target::AtMost(1.25)),
        gate.rate_against(&nothing, Target::None),
        gate.p99_against(&nothing, Target::None),
    ])
}

/// A connection for each trivial query. All but PgBouncer pay for a new backend every time.
fn short(bench: &mut Bench) -> Result<Vec<Row>> {
    let workload = Workload::Rate {
        script: Script::Custom("SELECT 1".into()),
        arguments: &["--connect", "--client=4", "--jobs=4", "--time=1"],
    };
    let mut sweep =
        |peer| bench.best_of(&bench.options.peers.candidates(peer, &[1, 4], &[]), &workload, 2);
    let fronts = [sweep(Peer::Haproxy)?, Front::Gate, Front::Nothing, sweep(Peer::Pgbouncer)?];
    let [haproxy, gate, nothing, pgbouncer] = bench.score_in_turns(fronts, &workload, 6)?;
    Ok([nothing, haproxy, pgbouncer].map(|rival| gate.rate_against(&rival, Target::None)).into())
}
