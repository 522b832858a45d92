//! Loads that change over time, in the shapes that Vitess's Snake is tried with.

use std::{
    f64::consts::TAU,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use lab::{
    client::{Report, Summary},
    gate::GateOptions,
    hosts::Guest,
    pgbench,
};

use super::{
    Bench, Case,
    plot::{self, Line},
    row::{Row, Target, percentile},
};
use crate::storm::Storm;

/// Short, so that each point of a plot stands on enough answers.
const COST: Duration = Duration::from_millis(5);

/// For how long the rate is steady, and what one point of a plot covers.
const STEP: Duration = Duration::from_millis(500);

/// The clients of one host.
#[derive(Clone, Copy)]
struct Stream {
    priority: Option<u8>,
    /// The load in multiples of the capacity, as the run goes from 0 to 1.
    shape: fn(f64) -> f64,
}

pub fn cases() -> Vec<Case> {
    let alone = |shape| vec![Stream { priority: None, shape }];
    let class = |priority, shape| Stream { priority: Some(priority), shape };
    let classes = vec![class(0, |_| 0.3), class(40, |at| 0.1 + 1.4 * wave(at)), class(90, |_| 2.0)];
    [
        ("constant", alone(|_| 5.0)),
        ("sine", alone(|at| 0.3 + 4.7 * wave(2.0 * at))),
        ("ramp-up", alone(|at| 5.0 * at)),
        ("ramp-down", alone(|at| 5.0 * (1.0 - at))),
        ("brown-noise", alone(brown_noise)),
        ("priorities", classes),
    ]
    .map(|(name, streams)| {
        Case::new(format!("profile-{name}"), move |bench| measure(bench, name, &streams))
    })
    .into()
}

/// From 0 to 1 and back, in each turn.
fn wave(turns: f64) -> f64 {
    (1.0 - (TAU * turns).cos()) / 2.0
}

/// A random walk, the same in every run.
fn brown_noise(at: f64) -> f64 {
    let mut rng = Rng::with_seed(1);
    let stride = |level: f64, _| (level + rng.f64() - 0.5).clamp(0.3, 5.0);
    (0..(200.0 * at) as u32).fold(1.0, stride)
}

struct Run {
    capacity: f64,
    steps: Vec<Range<Duration>>,
    /// One for each stream.
    reports: Vec<Report>,
    limits: Line,
}

fn measure(bench: &mut Bench, name: &str, streams: &[Stream]) -> Result<Vec<Row>> {
    let run = offer(bench, streams)?;
    plot(bench, name, streams, &run)?;
    let sum = |window: &Range<Duration>, value: fn(&Report, Range<Duration>) -> f64| -> f64 {
        run.reports.iter().map(|report| value(report, window.clone())).sum()
    };
    let mean = |value: &dyn Fn(&Range<Duration>) -> f64| {
        run.steps.iter().map(value).sum::<f64>() / run.steps.len() as f64
    };
    let possible = mean(&|step| sum(step, offered).min(run.capacity));
    let goodput = mean(&|step| sum(step, Report::goodput));
    let all = Report::of_steps(run.reports.into_iter().map(|it| (Duration::ZERO, it))).total();
    Ok(vec![
        Row::ratio("goodput against the most possible, /s", [(possible, goodput)], Target::None),
        Row::absolute("answer p99, ms", [percentile(&all.answer_latency, 99)], Target::None),
        Row::absolute("late, timed out or failed, %", [all.percent(all.let_down())], Target::None),
    ])
}

fn offered(report: &Report, step: Range<Duration>) -> f64 {
    report.summary(step).offered as f64 / STEP.as_secs_f64()
}

fn offer(bench: &mut Bench, streams: &[Stream]) -> Result<Run> {
    let span = bench.span(16);
    let steps = (0..span.div_duration_f64(STEP) as u32).map(|it| STEP * it..STEP * (it + 1));
    let steps = Vec::from_iter(steps);
    let capacity = pgbench::capacity(&bench.lab, COST, Duration::from_secs(2))?;
    let mut guests = streams.iter().map(|_| bench.lab.guest()).collect::<Result<Vec<_>>>()?;
    let class = |(guest, stream): (&Guest, &Stream)| {
        stream.priority.map(|it| guest.class(&format!("p{it}"), &format!("priority = {it}")))
    };
    let settings = guests.iter().zip(streams).filter_map(class).collect();
    let gate = bench.lab.gate_with(&GateOptions { settings, ..bench.gate_options() })?;

    let mut loads = Vec::from_iter(streams.iter().map(|_| Vec::new()));
    let (start, mut seed, mut limits) = (Instant::now(), 0, Line::new("", []));
    for step in &steps {
        let middle = step.start + STEP / 2;
        for ((stream, guest), loads) in streams.iter().zip(&mut guests).zip(&mut loads) {
            let storm =
                Storm { cost: COST, overload: (stream.shape)(middle.div_duration_f64(span)) };
            seed += 1;
            let load = storm.seeded(&bench.lab, capacity, STEP, seed);
            let load = bench.lab.as_guest(guest, |lab| load.start(&lab.clients, lab.destination()));
            loads.push((start.elapsed(), load));
        }
        thread::sleep(middle.saturating_sub(start.elapsed()));
        limits.points.push((middle.as_secs_f64(), gate.metrics()?.sum("dbweir_limit")?));
        thread::sleep(step.end.saturating_sub(start.elapsed()));
    }
    let mut reports = Vec::new();
    for loads in loads {
        let finished = loads.into_iter().map(|(started, load)| Ok((started, load.finish()?)));
        reports.push(Report::of_steps(finished.collect::<Result<Vec<_>>>()?));
    }
    Ok(Run { capacity, steps, reports, limits })
}

fn plot(bench: &Bench, name: &str, streams: &[Stream], run: &Run) -> Result<()> {
    let lines = |value: &dyn Fn(&Report, Range<Duration>) -> f64| {
        Vec::from_iter(streams.iter().zip(&run.reports).map(|(stream, report)| {
            let point = |step: &Range<Duration>| {
                ((step.start + STEP / 2).as_secs_f64(), value(report, step.clone()))
            };
            let name = stream.priority.map(|it| format!("priority {it}")).unwrap_or_default();
            Line::new(name, run.steps.iter().map(point))
        }))
    };
    let shed = |it: Summary| it.percent(it.refused());
    let p99 = |it: Summary| percentile(&it.answer_latency, 99);
    let capacity = Some(run.capacity);
    let panels = [
        ("offered, /s (dashed: capacity)", lines(&offered), capacity),
        ("goodput, /s", lines(&Report::goodput), capacity),
        ("p99 of answers, ms", lines(&|report, step| p99(report.summary(step))), None),
        ("limit", vec![run.limits.clone()], None),
        ("shed, %", lines(&|report, step| shed(report.summary(step))), None),
    ];
    plot::profile(&bench.options.plots, name, &panels)
}
