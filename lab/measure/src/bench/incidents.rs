//! Knowing who asks: what that gains in an incident, and what it costs until then.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests, Step},
    gate::{Gate, GateOptions},
    hosts::class,
    peers::{Peer, SECOND_ROLE, Tuning},
    process::Run,
    wait,
    wire::postgres::Target as Login,
};

use super::{
    Bench, Case, MAX_SPAN, WARM_UP, idle,
    row::{Row, Target, percentile},
};
use crate::{
    bad_query::{self, DEADLINE, DROP_INDEX, Running},
    table::millis,
};

const OBSERVE: &str = "mode = \"observe\"";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("roles-behind-pgbouncer", |bench| roles(bench, "")).with_peers(),
        Case::new("roles-behind-pgbouncer-refusing", |bench| roles(bench, bad_query::SETTING))
            .with_peers(),
        Case::new("why-and-throttle", why_and_throttle),
        // These clients fill the CPU, which the daemon shares.
        Case::new("observe-point-selects", |bench| idle::measure(bench, 8, OBSERVE)),
        Case::new("observe-1000-backends", many_backends),
    ]
}

/// Two roles share a PgBouncer on the Unix socket and run the same query. One floods it.
fn roles(bench: &mut Bench, setting: &str) -> Result<Vec<Row>> {
    const POOL: u32 = 32;
    const COST: Duration = Duration::from_millis(5);
    const PER_SECOND: f64 = 30.0;
    bench.lab.ask(&format!("CREATE ROLE {SECOND_ROLE} LOGIN"))?;
    let (span, query) = (bench.span(4), RequestKind::query("query", bench.lab.cpu_query(COST)));
    let flooder =
        class("flooder", &format!("users = [\"{SECOND_ROLE}\"]\npriority = 100\n{setting}"));
    let pairs = bench.compare_with_classes(&flooder, |lab, _| {
        lab.behind(Peer::Pgbouncer, Tuning::new(POOL, None), |lab| {
            let pool = |login| Connections::pool(&lab.clients, login, POOL as usize);
            let (own, other) =
                (pool(Login { user: SECOND_ROLE.into(), ..lab.target() })?, pool(lab.target())?);
            let thrice = Arrivals::steady(3.0 / COST.as_secs_f64(), MAX_SPAN);
            let flood = Requests::new(thrice, [query.clone()], DEADLINE).start(&own);
            thread::sleep(WARM_UP);
            let steady =
                Requests::patient(Arrivals::steady(PER_SECOND, WARM_UP + span), [query.clone()]);
            let it = steady.start(&other).finish()?.summary(WARM_UP..WARM_UP + span);
            ensure!(it.unanswered() == 0, "the other role was let down: {it:?}");
            let flood = flood.abandon().summary(2 * WARM_UP..2 * WARM_UP + span);
            Ok((it.answer_latency, (flood.answered + flood.late) as f64 / span.as_secs_f64()))
        })
    })?;
    Ok(vec![
        Row::compare(
            "the other role's p99, ms",
            &pairs,
            |it| percentile(&it.0, 99),
            Target::AtMost(0.2),
        ),
        Row::compare("its p50, ms", &pairs, |it| percentile(&it.0, 50), Target::None),
        Row::compare("the flood's answers/s", &pairs, |it| it.1, Target::None),
    ])
}

/// An index is dropped, and the operator runs the first command that `why` prints.
fn why_and_throttle(bench: &mut Bench) -> Result<Vec<Row>> {
    const CALM: Duration = Duration::from_secs(4);
    const STEP: Duration = Duration::from_millis(50);
    bad_query::create_table(&bench.lab)?;
    let (span, mut rounds) = (bench.span(2), Vec::new());
    for round in 0..bench.rounds(3) {
        let options = bench.gate_options();
        rounds.push(bench.without_gate(|lab| {
            if round > 0 {
                lab.ask(bad_query::CREATE_INDEX)?;
            }
            // What the last round left would hide this one's overload.
            let state = tempfile::tempdir_in(lab.dir())?;
            let wrapper = vec![format!("STATE_DIRECTORY={}", state.path().display())];
            let gate = lab.gate_with(&GateOptions { wrapper, ..options })?;
            let Running { culprit: _culprit, others } = bad_query::USUAL.start(lab, MAX_SPAN)?;
            thread::sleep(CALM);
            lab.ask(DROP_INDEX)?;
            let dropped = others.elapsed();
            let (story, words) = wait::until_some("why prints a throttle", || advice(&gate))?;
            let ordered = others.elapsed();
            let said = gate.command("throttle")?.args(words.split(' ')).run()?;
            ensure!(story.contains("FROM orders"), "why blames another statement:\n{story}");
            if round == 0 {
                println!("$ dbweir why\n{story}\n$ dbweir throttle {words}\n{said}");
            }
            thread::sleep(span + DEADLINE);
            let (report, end) = (others.abandon(), ordered + span);
            let steps = (0..).map(|step| ordered + step * STEP).take_while(|&at| at < end);
            let last_miss =
                steps.filter(|&at| report.summary(at..at + STEP).unanswered() > 0).last();
            let before = report.summary(ordered - 2 * DEADLINE..ordered - DEADLINE);
            Ok([
                millis(ordered - dropped),
                before.percent(before.answered),
                last_miss.map_or(0.0, |at| millis(at + STEP - ordered)),
            ])
        })?);
    }
    let each = |at: usize| rounds.iter().map(move |round| round[at]);
    Ok(vec![
        Row::absolute("why names the shape after, ms", each(0), Target::None),
        Row::absolute("others in time until then, %", each(1), Target::None),
        Row::absolute(
            "all in time from the throttle on after, ms",
            each(2),
            Target::AtMost(1000.0),
        ),
    ])
}

/// What `why` says, and the arguments of its throttle.
fn advice(gate: &Gate) -> Result<Option<(String, String)>> {
    let story = gate.command("why")?.run()?;
    let words = story.lines().find_map(|line| Some(line.split_once("dbweir throttle ")?.1.into()));
    Ok(words.map(|words| (story, words)))
}

fn many_backends(bench: &mut Bench) -> Result<Vec<Row>> {
    const BACKENDS: usize = 1000;
    const COST: Duration = Duration::from_micros(300);
    bench.lab.database.restart_with_settings("max_connections = 1100")?;
    let (lab, span) = (&bench.lab, bench.span(3));
    let pool = Connections::pool(&lab.clients, lab.target(), BACKENDS)?;
    let gate = lab.gate_with(&GateOptions { settings: OBSERVE.into(), ..bench.gate_options() })?;
    let looping = Arrivals::Looping { clients: BACKENDS, span: MAX_SPAN };
    let row = |what, kind: Option<RequestKind>| {
        let load = kind.map(|kind| Requests::patient(looping, [kind]).start(&pool));
        thread::sleep(2 * WARM_UP);
        let rounds = (0..bench.rounds(3))
            .map(|_| gate.percent_of_a_core(span))
            .collect::<Result<Vec<_>>>()?;
        load.map(|load| load.stop()).transpose()?;
        anyhow::Ok(Row::absolute(what, rounds, Target::AtMost(1.0)))
    };
    Ok(vec![
        row("the daemon, % of a core: all idle", None)?,
        row("  each asks once a second", Some(once_a_second(lab, COST)))?,
        row("  all in a statement at once", Some(RequestKind::query("busy", lab.cpu_query(COST))))?,
    ])
}

/// A request holds its connection for a second, and works at some point of that.
fn once_a_second(lab: &Lab, cost: Duration) -> RequestKind {
    let sql = lab.cpu_query(cost);
    RequestKind::new("light", move |rng| {
        let before = Duration::from_millis(rng.u64(..1000));
        vec![
            Step::Pause(before),
            Step::Query(sql.clone()),
            Step::Pause(Duration::from_secs(1) - before),
        ]
    })
}
