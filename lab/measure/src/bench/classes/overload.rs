//! Under overload, the important and the quiet are served first.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{
    client::{Arrivals, Load, Pool, Step, Summary},
    pgbench,
    stats::Latencies,
    wait::HANG,
};

use crate::{
    bench::{
        Bench, WARM_UP,
        row::{Row, Target, percentile},
    },
    storm::{self, Storm},
};

const STORM: Storm = storm::USUAL;
const STORM_SECONDS: u64 = 10;

/// A priority 0 client beside 64 busy connections, all with the same query.
pub fn priority(bench: &mut Bench) -> Result<Vec<Row>> {
    // Few enough that the probes add little load of their own.
    const NEW_PER_SECOND: f64 = 10.0;
    const PAUSE: Duration = Duration::from_millis(40);

    let (span, query) = (bench.span(4), bench.lab.cpu_query(Duration::from_millis(5)));
    let mut guest = bench.lab.guest()?;
    let pairs = bench.compare_with_classes(&guest.class("top", "priority = 0"), |lab, _| {
        let steps = vec![Step::Query(query.clone()), Step::Pause(PAUSE)];
        let pooled = lab.as_guest(&mut guest, |lab| Pool::start(lab, 1, move |_| steps.clone()))?;
        let busy = Pool::looping(lab, 64, query.clone())?;
        thread::sleep(2 * WARM_UP);
        let from = Instant::now();
        let new = Load::patient(Arrivals::steady(NEW_PER_SECOND, span), query.clone());
        let new = lab.as_guest(&mut guest, |lab| new.start(&lab.clients, lab.destination()));
        let (new, pooled) = (new.finish()?.total(), pooled.stop_since(from)?);
        busy.abandon()?;
        Ok((pooled, new))
    })?;
    let p99 = |latencies: &Latencies| percentile(latencies, 99);
    let unanswered = pairs.iter().map(|pair| pair.with.1.unanswered() as f64);
    let tenth = Target::AtMost(0.1);
    Ok(vec![
        Row::compare("pooled connection p99, ms", &pairs, |(pooled, _)| p99(pooled), tenth),
        Row::compare("new connection p99, ms", &pairs, |(_, new)| p99(&new.answer_latency), tenth),
        Row::absolute("new connections unanswered", unanswered, Target::AtMost(0.0)),
    ])
}

/// Together five times the capacity. The middle class is the heaviest, so valves would pick it.
pub fn three_classes(bench: &mut Bench) -> Result<Vec<Row>> {
    let plan = [("top", 0, 0.5), ("middle", 40, 2.5), ("bottom", 90, 2.0)];
    let span = bench.span(STORM_SECONDS);
    let window = STORM.window(span)?;
    let capacity = STORM.capacity(&bench.lab)?;
    let mut guests = [bench.lab.guest()?, bench.lab.guest()?, bench.lab.guest()?];
    let classes: String = (guests.iter().zip(plan))
        .map(|(guest, (name, priority, _))| guest.class(name, &format!("priority = {priority}")))
        .collect();
    let mut rounds = Vec::new();
    for _ in 0..bench.rounds(1) {
        rounds.push(bench.with_classes(&classes, |lab| {
            let loads =
                Vec::from_iter(guests.iter_mut().zip(plan).map(|(guest, (.., overload))| {
                    lab.as_guest(guest, |lab| {
                        Storm { overload, ..STORM }.start(lab, capacity, span)
                    })
                }));
            loads.into_iter().map(|load| load.finish()).collect::<Result<Vec<_>>>()
        })?);
    }
    let judged = |class: usize| {
        Vec::from_iter(rounds.iter().map(|reports| reports[class].summary(window.clone())))
    };
    let shed = |class| judged(class).into_iter().map(|it| it.percent(it.refused()));
    let top = judged(0);
    let top_shed = rounds.iter().map(|reports| reports[0].total().refused() as f64);
    let top_answered = top.iter().map(|it| it.percent(it.answered));
    let top_p99 = top.iter().map(|it| percentile(&it.answer_latency, 99));
    Ok(vec![
        Row::absolute("top class shed, onset included", top_shed, Target::AtMost(0.0)),
        Row::absolute("top class answered in time, %", top_answered, Target::AtLeast(99.0)),
        Row::absolute("top class p99, ms", top_p99, Target::None),
        Row::ratio("bottom shed against middle, %", shed(1).zip(shed(2)), Target::AtLeast(1.0)),
    ])
}

struct Quiet {
    clients: Summary,
    after_onset: Summary,
    /// `None` if the dump failed.
    dump: Option<Duration>,
    storm: Summary,
}

/// With no settings, beside another host's storm.
pub fn quiet_host(bench: &mut Bench) -> Result<Vec<Row>> {
    let span = bench.span(STORM_SECONDS);
    let window = STORM.window(span)?;
    pgbench::initialize(&bench.lab, 1)?;
    let capacity = STORM.capacity(&bench.lab)?;
    let mut guest = bench.lab.guest()?;
    let mut rounds = Vec::new();
    for _ in 0..bench.rounds(1) {
        rounds.push(bench.with_classes("", |lab| {
            // It is stopped once the quiet host is done.
            let storm = STORM.start(lab, capacity, span + HANG);
            lab.as_guest(&mut guest, |lab| {
                let quiet = Storm { overload: 0.2, ..STORM }.start(lab, capacity, span);
                let report = quiet.finish()?;
                let (clients, after_onset) = (report.total(), report.summary(window.clone()));
                let directory = lab.dir().join(format!("dump-{}", rounds.len()));
                let mut dump = lab.tool("pg_dump");
                dump.args(["--jobs=8", "--format=directory", "--no-sync", "--file"]).arg(directory);
                let start = Instant::now();
                let finished = dump.status()?.success() && !storm.remaining().is_zero();
                let dump = finished.then(|| start.elapsed());
                Ok(Quiet { clients, after_onset, dump, storm: storm.stop()?.total() })
            })
        })?);
    }
    let each = |value: fn(&Quiet) -> f64| rounds.iter().map(value);
    let answered = each(|it| it.clients.percent(it.clients.answered + it.clients.late));
    let in_time = each(|it| it.after_onset.percent(it.after_onset.answered));
    let p99 = each(|it| percentile(&it.clients.answer_latency, 99));
    let dump = each(|it| it.dump.map_or(f64::NAN, |took| took.as_secs_f64()));
    let shed = each(|it| it.storm.percent(it.storm.refused()));
    Ok(vec![
        Row::absolute("quiet host answered, %", answered, Target::AtLeast(99.0)),
        Row::absolute("in time, after the onset, %", in_time, Target::AtLeast(99.0)),
        Row::absolute("p99, onset included, ms", p99, Target::None),
        Row::absolute("its pg_dump -j8 takes, s", dump, Target::AtMost(HANG.as_secs_f64())),
        Row::absolute("storming host shed, %", shed, Target::None),
    ])
}
