//! Connection storms: the database must go on answering, and the rest must hear so at once.

use std::{thread, time::Duration};

use anyhow::Result;
use lab::client::{Report, Summary};

use super::{
    Bench, Case, Options,
    row::{Row, Target, percentile},
};
use crate::{
    storm::{self, Storm},
    table,
};

/// The one cost for which refusals have a target.
const USUAL_COST: Duration = storm::USUAL.cost;

/// How long half of the capacity is offered after a storm, to see when refusals stop.
const CALM: Duration = Duration::from_secs(3);

/// With no gate the collapse is complete soon after the onset, so this much of it is enough.
const GLIMPSE: Duration = Duration::from_secs(2);

pub fn cases(options: &Options) -> Vec<Case> {
    let mut cases = Vec::new();
    let costs = [Duration::from_millis(5), USUAL_COST, Duration::from_millis(200)];
    // Under TLS the login outweighs a shorter query, and there is no target for such a storm.
    for cost in costs.into_iter().filter(|&cost| options.tls.is_none() || cost >= USUAL_COST) {
        for overload in [3.0, 10.0] {
            let name = format!("storm-{cost:?}-{overload}x");
            cases.push(Case::new(name, move |bench| {
                measure(bench, Storm { cost, overload }, storm::SECONDS)
            }));
        }
    }
    cases
}

struct Round {
    capacity: f64,
    goodput: f64,
    clients: Summary,
    refusing_after: Duration,
}

pub fn measure(bench: &mut Bench, storm: Storm, seconds: u64) -> Result<Vec<Row>> {
    let span = bench.span(seconds);
    let rounds =
        (0..bench.rounds(1)).map(|_| round(bench, storm, span)).collect::<Result<Vec<_>>>()?;
    let each = |value: fn(&Round) -> f64| rounds.iter().map(value);
    let capacity = rounds[0].capacity;
    let goodput_without = glimpse_without_gate(bench, storm, capacity)?;
    let refusal_target =
        if storm.cost == USUAL_COST { Target::AtMost(100.0) } else { Target::None };
    Ok(vec![
        Row::ratio(
            "goodput, /s",
            each(|it| it.capacity).zip(each(|it| it.goodput)),
            Target::AtLeast(0.9),
        ),
        Row::ratio("goodput with no gate, /s", [(capacity, goodput_without)], Target::AtMost(0.1)),
        Row::absolute(
            "late, timed out or failed, %",
            each(|it| it.clients.percent(it.clients.let_down())),
            Target::AtMost(1.0),
        ),
        Row::absolute(
            "answer p99, ms",
            each(|it| percentile(&it.clients.answer_latency, 99)),
            Target::None,
        ),
        Row::absolute(
            "refusal p99, ms",
            each(|it| percentile(&it.clients.refusal_latency, 99)),
            refusal_target,
        ),
        Row::absolute(
            "refusals stop after, s",
            each(|it| it.refusing_after.as_secs_f64()),
            Target::AtMost(1.0),
        ),
    ])
}

fn round(bench: &mut Bench, storm: Storm, span: Duration) -> Result<Round> {
    let window = storm.window(span)?;
    let capacity = bench.without_gate(|lab| storm.capacity(lab))?;

    let (during, after) = bench.with_gate(|lab| {
        let during = storm.start(lab, capacity, span);
        thread::sleep(during.remaining());
        let after = Storm { overload: 0.5, ..storm }.start(lab, capacity, CALM);
        Ok((during.finish()?, after.finish()?))
    })?;
    let clients = during.summary(window.clone());
    if bench.options.log {
        table::print_series(&during, span);
        table::print_messages("with the gate", &clients.refusals);
    }
    table::print_messages("with the gate", &clients.errors);

    Ok(Round {
        capacity,
        goodput: during.goodput(window),
        clients,
        refusing_after: refusing_after(span, &during, &after),
    })
}

/// The goodput with no gate. It is slow to measure and never in doubt, so one round is enough.
fn glimpse_without_gate(bench: &mut Bench, storm: Storm, capacity: f64) -> Result<f64> {
    let glimpse = storm.onset()..storm.onset() + GLIMPSE;
    bench.without_gate(|lab| {
        let load = storm.start(lab, capacity, glimpse.end);
        thread::sleep(load.remaining());
        Ok(load.so_far().goodput(glimpse))
    })
}

fn refusing_after(span: Duration, during: &Report, after: &Report) -> Duration {
    let stragglers = during.last_refusal().map(|heard| heard.saturating_sub(span));
    stragglers.max(after.last_refusal()).unwrap_or_default()
}
