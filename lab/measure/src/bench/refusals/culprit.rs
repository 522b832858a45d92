//! An index is dropped under one statement of a shared pool, and then made again.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use lab::{
    Lab,
    client::{Conversation, RunningLoad},
    services::{Kind, mariadb},
};

use crate::capacity::capacity;
use crate::{
    bad_query::{self, BadQuery, CREATE_INDEX, DEADLINE, DROP_INDEX, ONSET, Running},
    bench::{
        Bench, Case,
        row::{Row, Target},
    },
    table::{self, millis},
};

/// Before the index is dropped.
const CALM: Duration = Duration::from_millis(500);

/// Refusals must stop within this of the cure, and are watched for twice as long.
const RECOVERY: Duration = Duration::from_secs(1);

/// A bound on a run that is stopped when it has been through all its stages.
const MAX_SPAN: Duration = Duration::from_secs(600);

/// So many scans take about a minute.
const MINUTE: BadQuery = BadQuery { lookups: 2000, per_second: 20.0, ..bad_query::USUAL };

/// Seldom enough to add little load.
const LOOK_EVERY: Duration = Duration::from_millis(50);

const OLDEST_CULPRIT: &str = "
    SELECT coalesce(max(extract(epoch FROM clock_timestamp() - query_start)), 0)
    FROM pg_stat_activity
    WHERE state = 'active' AND query LIKE '%FROM orders%' AND pid <> pg_backend_pid()";

const OLDEST_ON_MARIADB: &str = "
    SELECT coalesce(max(time_ms), 0) / 1000 FROM information_schema.processlist
    WHERE info LIKE '%FROM orders%' AND id <> connection_id()";

const OLDEST_ON_MYSQL: &str = "
    SELECT coalesce(max(timer_wait), 0) / 1e12 FROM performance_schema.events_statements_current
    WHERE end_event_id IS NULL AND sql_text LIKE 'SELECT sum%'";

pub fn cases() -> Vec<Case> {
    let usual = bad_query::USUAL;
    let case = |name: &str, bad| {
        Case::new(name, move |bench| {
            bad_query::create_table(&bench.lab)?;
            measure(bench, bad)
        })
    };
    vec![
        case("pool-bad-query-scan", usual),
        case("pool-bad-query-minute", MINUTE),
        Case::new("pool-bad-query-parallel", parallel),
        case("pool-bad-query-2000-shapes", BadQuery { shapes: 1999, ..usual }),
        case("pool-bad-query-impatient-scan", BadQuery { impatient: true, ..usual }),
        case("pool-bad-query-impatient-minute", BadQuery { impatient: true, ..MINUTE }),
        case("mysql-bad-query-scan", usual).on([Kind::Mariadb]),
        case("mysql-bad-query-impatient", BadQuery { impatient: true, ..usual })
            .on([Kind::Mariadb]),
    ]
}

fn parallel(bench: &mut Bench) -> Result<Vec<Row>> {
    let (lab, bad) = (&mut bench.lab, bad_query::USUAL);
    lab.database.restart_with_settings("max_parallel_workers_per_gather = 2")?;
    bad_query::create_table(lab)?;
    let plan =
        lab.ask(&format!("BEGIN; {DROP_INDEX}; EXPLAIN {}; ROLLBACK", bad.culprit_sql(1)))?;
    ensure!(plan.concat().contains("Parallel Seq Scan"), "the plan is not parallel: {plan:?}");
    measure(bench, bad)
}

struct Round {
    /// Percentages, from the end of the onset until the cure begins.
    others_in_time: f64,
    busy: f64,
    culprit_goodput: f64,
    /// Of a culprit that was seen running.
    longest: Duration,
    last_refusal_after_cure: Duration,
    failed: usize,
}

fn measure(bench: &mut Bench, bad: BadQuery) -> Result<Vec<Row>> {
    let span = bench.span(3);
    let (mut rounds, mut room) = (Vec::new(), Vec::new());
    for _ in 0..bench.rounds(1) {
        // One that takes a minute is never answered in time.
        if bad.lookups == 1 {
            room.push(bench.without_gate(|lab| room_for_culprit(lab, bad))?);
        }
        rounds.push(bench.refusing(|lab| run(lab, bad, span))?);
    }
    let each = |value: fn(&Round) -> f64| rounds.iter().map(value);
    let cured = each(|it| millis(it.last_refusal_after_cure));
    let mut rows = vec![
        Row::absolute("others in time, %", each(|it| it.others_in_time), Target::AtLeast(99.0)),
        Row::absolute("the database's CPU use, %", each(|it| it.busy), Target::AtLeast(90.0)),
        Row::absolute("last refusal after the cure, ms", cured, Target::AtMost(millis(RECOVERY))),
        Row::absolute(
            "broken connections and other errors",
            each(|it| it.failed as f64),
            Target::AtMost(0.0),
        ),
    ];
    if !room.is_empty() {
        let goodput = room.into_iter().zip(each(|it| it.culprit_goodput));
        rows.push(Row::ratio(
            "culprit's goodput against the CPU left, /s",
            goodput,
            Target::AtLeast(0.8),
        ));
    }
    if bad.impatient {
        let overrun = each(|it| millis(it.longest.saturating_sub(DEADLINE)));
        rows.push(Row::absolute(
            "runs on after its client left, ms",
            overrun,
            Target::AtMost(200.0),
        ));
    }
    Ok(rows)
}

/// How many culprits a second fit in the CPU time that the others leave.
fn room_for_culprit(lab: &Lab, bad: BadQuery) -> Result<f64> {
    let left = 1.0 - bad_query::OTHERS_PER_SECOND / capacity(lab, &bad.others(lab))?;
    lab.ask(&bad_query::drop_index(lab))?;
    let alone = capacity(lab, &bad.culprit())?;
    lab.ask(CREATE_INDEX)?;
    Ok(left * alone)
}

fn run(lab: &Lab, bad: BadQuery, span: Duration) -> Result<Round> {
    let mut operator = Conversation::open(&lab.clients, lab.destination())?;
    let cgroup = lab.database_cgroup()?;
    let oldest = match lab.services[..] {
        [] => OLDEST_CULPRIT,
        _ if mariadb::is_mysql() => OLDEST_ON_MYSQL,
        _ => OLDEST_ON_MARIADB,
    };
    let Running { culprit, others } = bad.start(lab, MAX_SPAN)?;
    thread::sleep(CALM);
    operator.ask(&bad_query::drop_index(lab))?;
    thread::sleep(ONSET);
    let (from, cpu_before) = (others.elapsed(), cgroup.cpu_time()?);
    let longest = longest_culprit(&mut operator, oldest, &others, from + span)?;
    let (to, cpu) = (others.elapsed(), cgroup.cpu_time()? - cpu_before);
    operator.ask(CREATE_INDEX)?;
    let cured = others.elapsed();
    thread::sleep(2 * RECOVERY);
    let (culprit, others) = (culprit.abandon(), others.abandon());
    let judged = others.summary(from..to);
    let mut failed = 0;
    for it in [culprit.total(), others.total()] {
        table::print_messages("dbweir", &it.errors);
        failed += it.failed();
    }
    let last_refusal = culprit.last_refusal().max(others.last_refusal()).unwrap_or_default();
    Ok(Round {
        others_in_time: judged.percent(judged.answered),
        busy: 100.0 * cpu.div_duration_f64(to - from),
        culprit_goodput: culprit.goodput(from..to),
        longest,
        last_refusal_after_cure: last_refusal.saturating_sub(cured),
        failed,
    })
}

fn longest_culprit(
    operator: &mut Conversation,
    oldest: &str,
    load: &RunningLoad,
    until: Duration,
) -> Result<Duration> {
    let mut longest = 0.0_f64;
    while load.elapsed() < until {
        longest = longest.max(operator.ask(oldest)?.concat().parse()?);
        thread::sleep(LOOK_EVERY);
    }
    Ok(Duration::from_secs_f64(longest))
}
