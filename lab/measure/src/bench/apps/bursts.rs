//! New connections: bursts of patient clients must pass, and a storm that dawdles must not.

use std::{thread, time::Duration};

use anyhow::Result;
use lab::{
    client::{Arrivals, Connections, Load, Report, RequestKind, Requests, Step},
    pgbench,
};

use crate::{
    bench::{
        Bench, Case,
        row::{Row, Target, percentile},
    },
    storm::{self, Storm},
};

const CAPACITY_SPAN: Duration = Duration::from_secs(1);

pub fn cases() -> Vec<Case> {
    let ms = Duration::from_millis;
    let burst = |name, arrivals, cost| Case::new(name, move |bench| patient(bench, arrivals, cost));
    vec![
        burst("app-burst-60-jobs", Arrivals::Even { clients: 60, span: ms(1000) }, ms(50)),
        Case::new("app-burst-over-capacity", over_capacity),
        burst("app-burst-100-jobs", Arrivals::Burst(100), ms(60)),
        burst("app-burst-tls-logins", Arrivals::Even { clients: 300, span: ms(800) }, ms(0))
            .with_tls(),
        Case::new("app-storm-with-pause", storm_with_pause),
    ]
}

fn over_capacity(bench: &mut Bench) -> Result<Vec<Row>> {
    let cost = storm::USUAL.cost;
    let capacity = pgbench::capacity(&bench.lab, cost, CAPACITY_SPAN)?;
    patient(bench, Arrivals::steady(1.25 * capacity, bench.span(5)), cost)
}

fn patient(bench: &mut Bench, arrivals: Arrivals, cost: Duration) -> Result<Vec<Row>> {
    let load = Load::patient(arrivals, bench.lab.cpu_query(cost));
    let pairs =
        bench.compare_once(|lab| load.clone().start(&lab.clients, lab.target()).finish())?;
    let unanswered = |report: &Report| {
        let it = report.total();
        it.percent(it.unanswered())
    };
    let latency = |percent| move |it: &Report| percentile(&it.total().answer_latency, percent);
    let (without, with) = (pairs.iter().map(|it| &it.without), pairs.iter().map(|it| &it.with));
    Ok(vec![
        Row::absolute("refused or failed, %", with.map(unanswered), Target::AtMost(0.0)),
        Row::absolute("the same with no gate, %", without.map(unanswered), Target::None),
        Row::compare("answers, /s", &pairs, |it| it.throughput(Duration::ZERO), Target::None),
        Row::compare("p50, ms", &pairs, latency(50), Target::None),
        Row::compare("p99, ms", &pairs, latency(99), Target::None),
    ])
}

/// Each client looks cheap and idle, before it asks for its work.
fn storm_with_pause(bench: &mut Bench) -> Result<Vec<Row>> {
    const STORM: Storm = Storm { overload: 3.0, ..storm::USUAL };
    let span = bench.span(storm::SECONDS);
    let window = STORM.window(span)?;
    let capacity = pgbench::capacity(&bench.lab, STORM.cost, CAPACITY_SPAN)?;
    let load = STORM.load(bench.lab.cpu_query(STORM.cost), capacity, span);
    let steps = [
        Step::Query("SET application_name = 'storm'".into()),
        Step::Pause(Duration::from_millis(600)),
        Step::Query(load.query),
    ];
    let requests = Requests::new(load.arrivals, [RequestKind::steps("work", steps)], load.deadline);
    let requests = Requests { timeout: load.patience, ..requests };
    let pairs = bench.compare_once(|lab| {
        let storm = requests.clone().start(&Connections::unpooled(&lab.clients, lab.target()));
        thread::sleep(storm.remaining());
        Ok(storm.so_far().goodput(window.clone()))
    })?;
    Ok(vec![
        Row::ratio("goodput, /s", pairs.iter().map(|it| (capacity, it.with)), Target::AtLeast(0.7)),
        Row::ratio("with no gate, /s", pairs.iter().map(|it| (capacity, it.without)), Target::None),
    ])
}
