//! Work of unlike cost or importance, on one database.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{
    Lab,
    client::{
        Application, Arrivals, Client, Connections, Part, Report, RequestKind, Requests, Step,
    },
    drivers::Driver,
    pgbench,
    services::Kind,
};

use crate::bench::{
    Bench, Case, Pair, Side,
    row::{Row, Target, percentile},
};

const SECONDS: u64 = 3;

/// Left out of the latencies: the gate needs a few ticks to notice the congestion.
const ONSET: Duration = Duration::from_millis(500);

/// So large that no request of an open-loop probe waits for a connection.
const PROBE_POOL: usize = 24;

const POINT_SELECT: &str = "SELECT abalance FROM pgbench_accounts WHERE aid = 1";

const KEEPS_ITS_RATE: Target = Target::AtLeast(0.95);
const TWICE_AS_LONG: Target = Target::AtMost(2.0);

pub fn cases() -> Vec<Case> {
    let asyncpg = Client::Driver(Driver::Asyncpg);
    vec![
        Case::new("app-transactions-beside-reports", transactions_beside_reports),
        Case::new("app-pings-among-queries", pings_among_queries),
        Case::new("app-lookups-beside-pings", |bench| lookups_beside_pool(bench, Client::Pooled)),
        Case::new("app-lookups-beside-asyncpg", move |bench| lookups_beside_pool(bench, asyncpg)),
        Case::new("app-lookups-beside-reports", lookups_beside_reports),
        Case::new("app-priority-beside-pings", priority_beside_pings),
        Case::new("app-report-beside-selects", report_beside_selects),
        Case::new("app-convoy-behind-writer", convoy_behind_writer),
        Case::new("app-reports-beside-hog", reports_beside_hog),
        Case::new("app-elastic-sessions", elastic_sessions),
        Case::new("mysql-lookups-beside-reports", lookups_beside_reports).on([Kind::Mariadb]),
        Case::new("mysql-thread-pool", bystander_in_thread_pool).on([Kind::Mariadb]),
    ]
}

fn costing(lab: &Lab, millis: u64) -> String {
    lab.cpu_query(Duration::from_millis(millis))
}

fn query(lab: &Lab, millis: u64) -> RequestKind {
    RequestKind::query("query", costing(lab, millis))
}

fn looping(clients: usize, span: Duration, kinds: impl Into<Vec<RequestKind>>) -> Part {
    Part::pooled(clients, Requests::patient(Arrivals::Looping { clients, span }, kinds))
}

fn probe(per_second: f64, span: Duration, kind: RequestKind) -> Part {
    Part::pooled(PROBE_POOL, Requests::patient(Arrivals::steady(per_second, span), [kind]))
}

/// asyncpg needs no ping of ours: its pool resets each connection that it takes back.
fn pinging_pool(lab: &Lab, span: Duration, client: Client) -> Part {
    let mut pool = looping(64, span, [query(lab, 10)]).through(client);
    pool.requests.ping = client == Client::Pooled;
    pool
}

fn select_flood(span: Duration) -> Part {
    looping(8, span, [RequestKind::query("select", POINT_SELECT)]).through(Client::Pgbench)
}

fn compare(bench: &mut Bench, parts: &[Part]) -> Result<Vec<Pair<Vec<Report>>>> {
    let application = Application::default();
    bench.compare(|lab| all_answered(application.run(lab, parts)?))
}

fn all_answered(reports: Vec<Report>) -> Result<Vec<Report>> {
    for it in reports.iter().map(Report::total) {
        ensure!(it.unanswered() == 0, "not all were answered: {:?} {:?}", it.refusals, it.errors);
    }
    Ok(reports)
}

fn latency(report: &Report, percent: usize) -> f64 {
    percentile(&report.summary(ONSET..Duration::MAX).answer_latency, percent)
}

/// From the start to the very last answer, because long queries end in waves.
fn rate(report: &Report) -> f64 {
    report.throughput(Duration::ZERO)
}

/// For work of which too little gets done for a percentile.
fn slowest(report: &Report) -> f64 {
    percentile(&report.total().answer_latency, 100)
}

fn transactions_beside_reports(bench: &mut Bench) -> Result<Vec<Row>> {
    let (span, sql) = (bench.span(SECONDS), bench.lab.cpu_query(Duration::from_micros(150)));
    // The timer rounds a pause up to the next millisecond.
    let statement = [Step::Query(sql), Step::Pause(Duration::from_millis(3))];
    let orm = RequestKind::steps("orm", vec![statement; 8].concat()).in_transaction(true);
    let parts = [probe(60.0, span, orm), looping(4, span, [query(&bench.lab, 100)])];
    let pairs = compare(bench, &parts)?;
    Ok(vec![
        Row::compare("transaction p50, ms", &pairs, |it| latency(&it[0], 50), Target::AtMost(1.0)),
        Row::compare("transaction p99, ms", &pairs, |it| latency(&it[0], 99), Target::AtMost(1.25)),
        Row::compare("reports, /s", &pairs, |it| rate(&it[1]), Target::None),
    ])
}

fn pings_among_queries(bench: &mut Bench) -> Result<Vec<Row>> {
    let think = Step::Pause(Duration::from_millis(10));
    let ping = RequestKind::steps("ping", [Step::Query("SELECT 1".into()), think]);
    // Long enough for each connection to have a past.
    let parts = [looping(24, bench.span(5), [ping, query(&bench.lab, 70)])];
    let pairs = compare(bench, &parts)?;
    let p99 = |it: &Vec<Report>| latency(&it[0].of("ping"), 99);
    Ok(vec![
        Row::compare("SELECT 1 p99, ms", &pairs, p99, Target::AtMost(1.0)),
        Row::compare("queries, /s", &pairs, |it| rate(&it[0].of("query")), Target::None),
    ])
}

fn lookups_beside_pool(bench: &mut Bench, client: Client) -> Result<Vec<Row>> {
    let (span, lab) = (bench.span(SECONDS), &bench.lab);
    let parts = [probe(40.0, span, query(lab, 2)), pinging_pool(lab, span, client)];
    let pairs = compare(bench, &parts)?;
    Ok(vec![
        Row::compare("lookup p99, ms", &pairs, |it| latency(&it[0], 99), Target::AtMost(0.3)),
        Row::compare("the pool's queries, /s", &pairs, |it| rate(&it[1]), Target::None),
    ])
}

fn lookups_beside_reports(bench: &mut Bench) -> Result<Vec<Row>> {
    let (span, lab) = (bench.span(SECONDS), &bench.lab);
    let parts = [probe(100.0, span, query(lab, 2)), looping(12, span, [query(lab, 300)])];
    let pairs = compare(bench, &parts)?;
    Ok(vec![
        Row::compare("lookup p99, ms", &pairs, |it| latency(&it[0], 99), Target::AtMost(0.2)),
        Row::compare("reports, /s", &pairs, |it| rate(&it[1]), KEEPS_ITS_RATE),
    ])
}

fn bystander_in_thread_pool(bench: &mut Bench) -> Result<Vec<Row>> {
    let pool = ["--thread-handling=pool-of-threads", "--thread-pool-size=8"];
    bench.lab.services[0].restart_with(&pool)?;
    let (span, lab) = (bench.span(SECONDS), &bench.lab);
    let parts = [looping(8, span, [query(lab, 1)]), looping(4, span, [query(lab, 30)])];
    let pairs = compare(bench, &parts)?;
    Ok(vec![
        Row::compare("lookups, /s", &pairs, |it| rate(&it[0]), KEEPS_ITS_RATE),
        Row::compare("lookup p99, ms", &pairs, |it| latency(&it[0], 99), Target::AtMost(1.25)),
        Row::compare("reports, /s", &pairs, |it| rate(&it[1]), KEEPS_ITS_RATE),
    ])
}

/// Both ask the same query, so that only its priority can help the client.
fn priority_beside_pings(bench: &mut Bench) -> Result<Vec<Row>> {
    let span = bench.span(SECONDS);
    let (top, busy) =
        (probe(10.0, span, query(&bench.lab, 10)), pinging_pool(&bench.lab, span, Client::Pooled));
    let mut guest = bench.lab.guest()?;
    let pairs = bench.compare_with_classes(&guest.class("top", "priority = 0"), |lab, _| {
        let open = |lab: &Lab, size| {
            Connections::pool(&lab.clients, lab.target(), size)?.warm_up(&top.warm_up)
        };
        let top_pool = lab.as_guest(&mut guest, |lab| open(lab, top.connections))?;
        let busy = busy.requests.clone().start(&open(lab, busy.connections)?);
        all_answered(vec![top.requests.clone().start(&top_pool).finish()?, busy.finish()?])
    })?;
    Ok(vec![
        Row::compare("priority 0 p99, ms", &pairs, |it| latency(&it[0], 99), Target::AtMost(0.1)),
        Row::compare("the pool's queries, /s", &pairs, |it| rate(&it[1]), Target::None),
    ])
}

fn report_beside_selects(bench: &mut Bench) -> Result<Vec<Row>> {
    pgbench::initialize(&bench.lab, 1)?;
    let span = bench.span(SECONDS);
    let parts = [looping(1, span, [query(&bench.lab, 100)]), select_flood(span)];
    let pairs = compare(bench, &parts)?;
    Ok(vec![
        Row::compare("slowest report, ms", &pairs, |it| slowest(&it[0]), TWICE_AS_LONG),
        Row::compare("selects, /s", &pairs, |it| rate(&it[1]), Target::None),
    ])
}

/// The flood of selects gives the writer somebody to yield to while it holds the lock.
fn convoy_behind_writer(bench: &mut Bench) -> Result<Vec<Row>> {
    const UPDATE: &str = "UPDATE pgbench_branches SET bbalance = bbalance + 1 WHERE bid = 1";
    pgbench::initialize(&bench.lab, 1)?;
    let span = bench.span(SECONDS);
    let holding = ["BEGIN", UPDATE, &costing(&bench.lab, 100), "COMMIT"];
    let holding = holding.map(|sql| Step::Query(sql.into()));
    let steps = [&[Step::Pause(Duration::from_millis(300))], &holding[..]].concat();
    let writer = looping(1, span, [RequestKind::steps("writer", steps)]);
    let convoy = probe(30.0, span, RequestKind::query("update", UPDATE));
    let pairs = compare(bench, &[convoy, writer, select_flood(span)])?;
    Ok(vec![
        Row::compare("convoy p99, ms", &pairs, |it| latency(&it[0], 99), TWICE_AS_LONG),
        Row::compare("slowest writer, ms", &pairs, |it| slowest(&it[1]), TWICE_AS_LONG),
    ])
}

fn reports_beside_hog(bench: &mut Bench) -> Result<Vec<Row>> {
    let parts = [looping(8, bench.span(SECONDS), [query(&bench.lab, 100)])];
    let _hog = bench.lab.hog(&bench.lab.cgroup().child("hog").make()?)?;
    let pairs = compare(bench, &parts)?;
    Ok(vec![Row::compare("reports, /s", &pairs, |it| rate(&it[0]), KEEPS_ITS_RATE)])
}

/// Two sessions of short statements, on an idle CPU.
fn elastic_sessions(bench: &mut Bench) -> Result<Vec<Row>> {
    // Elastic work starts with a twentieth of the CPU. By then its share has grown past a fifth.
    const GROWN: Duration = Duration::from_secs(3);
    let span = bench.span(2);
    let kind = RequestKind::query("query", bench.lab.cpu_query(Duration::from_micros(300)));
    let mut guest = bench.lab.guest()?;
    let pairs =
        bench.compare_with_classes(&guest.class("batch", "elastic = true"), |lab, side| {
            let from = if side == Side::Gated { GROWN } else { ONSET };
            let parts = [looping(2, from + span, [kind.clone()])];
            let reports =
                lab.as_guest(&mut guest, |lab| Application::default().run(lab, &parts))?;
            Ok(all_answered(reports)?[0].goodput(from..from + span))
        })?;
    Ok(vec![Row::compare("statements, /s", &pairs, |&it| it, Target::AtLeast(0.2))])
}
