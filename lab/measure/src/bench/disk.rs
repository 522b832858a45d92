//! The disk runs out, or only seems to, while the CPUs have room.

use std::{ops::Range, thread, time::Duration};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, Report, RequestKind, Requests},
    disk::{Pages, READS_PER_QUERY, SMALL_CACHE},
    gate::GateOptions,
    pgbench::{self, Script},
};

use super::{
    Bench, Case, SCALE, Side, WARM_UP,
    front::Front,
    row::{Row, Target, percentile},
};
use crate::{
    bad_query::{DEADLINE, SETTING},
    storm::Storm,
    table,
};

const READS_PER_SECOND: u32 = 600;
const CAPACITY: f64 = (READS_PER_SECOND / READS_PER_QUERY) as f64;
const OVERLOAD: f64 = 4.0;
/// Of a table that never fits the cache, and of one that fills it in a few seconds.
const LARGE: u32 = 4096;
const SMALL: u32 = 2048;
const POOL: usize = 64;
/// Half of the capacity is offered for this long, before the overload.
const CALM: Duration = Duration::from_secs(1);
/// PostgreSQL 18 leaves the reads of these to its I/O workers.
const BITMAP_SCANS: &str = "enable_indexscan = off";
const FIXED_LIMITS: [u32; 3] = [2, 4, 8];

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("disk-storm", |bench| overload(bench, false, "")),
        Case::new("disk-pool", |bench| overload(bench, true, "")),
        Case::new("disk-bitmap-storm", |bench| overload(bench, false, BITMAP_SCANS)),
        Case::new("disk-bitmap-pool", |bench| overload(bench, true, BITMAP_SCANS)),
        Case::new("disk-fsync", fsync),
        Case::new("disk-cold-pool", |bench| warm_up(bench, true)),
        Case::new("disk-cold-logins", |bench| warm_up(bench, false)),
    ]
}

fn connections(lab: &Lab, pooled: bool) -> Result<Connections> {
    if pooled {
        Connections::pool(&lab.clients, lab.target(), POOL)
    } else {
        Ok(Connections::unpooled(&lab.clients, lab.target()))
    }
}

/// On a server that has just started, and whose reads are throttled.
fn offer(
    bench: &mut Bench,
    options: Option<GateOptions>,
    pooled: bool,
    span: Duration,
) -> Result<Report> {
    let lab = &mut bench.lab;
    lab.restart()?;
    lab.throttle_reads(READS_PER_SECOND)?;
    let connections = connections(lab, pooled)?;
    let gate = options.map(|options| lab.gate_with(&options)).transpose()?;
    let offer = |times: f64, span| {
        let kind = RequestKind::query("read", Pages::query(LARGE));
        let requests = Requests::new(Arrivals::steady(times * CAPACITY, span), [kind], DEADLINE);
        Requests { timeout: (!pooled).then_some(2 * DEADLINE), ..requests }.start(&connections)
    };
    let _calm = offer(0.5, CALM);
    thread::sleep(CALM);
    let overload = offer(OVERLOAD, span);
    thread::sleep(overload.remaining());
    let report = overload.abandon();
    if bench.options.log {
        table::print_series(&report, span);
        gate.iter().for_each(|gate| eprintln!("{:?}", gate.status()));
    }
    Ok(report)
}

/// A pool's requests are never shed under a fixed limit, so the yardstick for both is the storm's.
fn overload(bench: &mut Bench, pooled: bool, settings: &str) -> Result<Vec<Row>> {
    let pages = Pages::create(&bench.lab, LARGE)?;
    let _evicted = pages.keep_evicted()?;
    bench.lab.database.restart_with_settings(&format!("{SMALL_CACHE}\n{settings}"))?;
    let window: Range<Duration> = bench.window(2 * Storm::RECOGNISED, 3000);
    let settings = if pooled { SETTING.into() } else { String::new() };
    let own = GateOptions { settings, ..bench.gate_options() };
    let (mut best, mut reports) = (Vec::new(), Vec::new());
    for _ in 0..bench.rounds(1) {
        let mut most = 0.0;
        for limit in FIXED_LIMITS {
            let options = GateOptions { limit: Some(limit), ..bench.gate_options() };
            let goodput = offer(bench, Some(options), false, window.end)?.goodput(window.clone());
            eprintln!("limit {limit}: {goodput:.1}/s");
            most = goodput.max(most);
        }
        best.push(most);
        reports.push(offer(bench, Some(own.clone()), pooled, window.end)?);
    }
    let without = offer(bench, None, pooled, window.end)?.goodput(window.clone());
    let goodput = best.iter().copied().zip(reports.iter().map(|it| it.goodput(window.clone())));
    let p99 = reports.iter().map(|it| percentile(&it.summary(window.clone()).answer_latency, 99));
    Ok(vec![
        Row::ratio("goodput, /s, against the best fixed limit", goodput, Target::AtLeast(0.9)),
        Row::ratio("  with no gate", [(best[0], without)], Target::None),
        Row::absolute("answer p99, ms", p99, Target::None),
        Row::absolute(
            "errors",
            reports.iter().map(|it| it.total().failed() as f64),
            Target::AtMost(0.0),
        ),
    ])
}

fn fsync(bench: &mut Bench) -> Result<Vec<Row>> {
    pgbench::initialize(&bench.lab, SCALE)?;
    bench.lab.database.restart_with_settings("fsync = on")?;
    let (script, span) = (Script::Builtin("tpcb-like"), bench.span(3));
    let pairs = bench.compare(|lab| pgbench::run(lab, &script, POOL, WARM_UP, span))?;
    Ok(vec![Row::compare("transactions/s", &pairs, |it| it.per_second, Target::AtLeast(0.95))])
}

/// Patient clients in closed loop, while the cache fills.
fn warm_up(bench: &mut Bench, pooled: bool) -> Result<Vec<Row>> {
    let (pages, span) = (Pages::create(&bench.lab, SMALL)?, bench.span(5));
    let pairs = bench.pairs(|bench, side| {
        bench.lab.restart()?;
        bench.lab.throttle_reads(READS_PER_SECOND)?;
        bench.behind(if side == Side::Gated { Front::Gate } else { Front::Nothing }, |lab| {
            let connections = connections(lab, pooled)?;
            pages.evict()?;
            let kind = RequestKind::query("read", Pages::query(SMALL));
            Requests::patient(Arrivals::Looping { clients: POOL, span }, [kind])
                .start(&connections)
                .finish()
        })
    })?;
    let unanswered = pairs.iter().map(|it| it.with.total().unanswered() as f64);
    Ok(vec![
        Row::compare("answers/s", &pairs, |it| it.throughput(span), Target::AtLeast(0.95)),
        Row::absolute("refused or failed", unanswered, Target::AtMost(0.0)),
    ])
}
