//! The ten outages.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests, Step},
    disk::{Pages, READS_PER_QUERY, SMALL_CACHE},
};

use super::stage::{MAX_SPAN, Stage, Who::*};
use crate::{
    bad_query::{self, BadQuery, CREATE_INDEX, DEADLINE, DROP_INDEX},
    capacity::capacity,
};

pub struct Drill {
    pub name: &'static str,
    /// Once: its tables, and its lines for `postgresql.conf`.
    pub prepare: fn(&Lab) -> Result<()>,
    pub settings: &'static str,
    /// Before each run, with no defence: [`Stage::capacity`].
    pub measure: fn(&Lab) -> Result<f64>,
    pub has_pooler: bool,
    /// The start of the outage, which is not judged.
    pub onset: Duration,
    pub play: fn(&mut Stage) -> Result<f64>,
}

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

const QUERY: Duration = ms(20);
const LOOKUP: Duration = ms(2);
const REPORT: Duration = ms(70);
const TENANT_QUERY: Duration = ms(5);
/// Where only latency suffers, an answer is late at so many times its cost.
const TOLERANCE: u32 = 10;
const READS_PER_SECOND: u32 = 600;
const PAGES: u32 = 4096;

const fn drill(name: &'static str, play: fn(&mut Stage) -> Result<f64>) -> Drill {
    let (settings, has_pooler, onset) = ("", false, ms(1500));
    Drill { name, prepare: |_| Ok(()), settings, measure: |_| Ok(0.0), has_pooler, onset, play }
}

pub const ALL: [Drill; 10] = [
    Drill { measure: |lab| capacity_at(lab, QUERY), ..drill("storm", storm) },
    Drill { measure: |lab| capacity_at(lab, QUERY), ..drill("pool-3x", pool) },
    Drill { prepare: bad_query::create_table, ..drill("plan-flip", plan_flip) },
    Drill { prepare: bad_query::create_table, ..drill("hang-ups", hang_ups) },
    Drill { measure: |lab| capacity_at(lab, REPORT), ..drill("reports", reports) },
    Drill {
        measure: |lab| capacity_at(lab, TENANT_QUERY),
        has_pooler: true,
        ..drill("tenant", tenant)
    },
    drill("leak", leak),
    Drill { prepare: |lab| lab.ask("CREATE TABLE locked ()").map(drop), ..drill("lock", lock) },
    Drill {
        prepare: |lab| Pages::create(lab, PAGES).map(drop),
        settings: SMALL_CACHE,
        onset: ms(3000),
        ..drill("slow-disk", slow_disk)
    },
    Drill { measure: |lab| capacity_at(lab, TENANT_QUERY), ..drill("reconnects", reconnects) },
];

fn work(lab: &Lab, cost: Duration) -> RequestKind {
    RequestKind::query("work", lab.cpu_query(cost))
}

/// Over open connections, so a defence that saves the logins gains by that.
fn capacity_at(lab: &Lab, cost: Duration) -> Result<f64> {
    capacity(lab, &work(lab, cost))
}

/// Half of the capacity, and then so many `times` it.
fn overload(
    stage: &mut Stage,
    on: &Connections,
    kind: RequestKind,
    times: f64,
    hangs_up: bool,
) -> f64 {
    let timeout = hangs_up.then_some(2 * DEADLINE);
    let offer = |stage: &mut Stage, times: f64| {
        let arrivals = stage.steady(times * stage.capacity);
        Requests { timeout, ..Requests::new(arrivals, [kind.clone()], DEADLINE) }.start(on)
    };
    let calm = offer(stage, 0.5);
    stage.pass_the_calm();
    let outage = offer(stage, times);
    calm.stop_arrivals();
    stage.goodput(outage, stage.capacity)
}

/// A connection for each query, at ten times capacity.
fn storm(stage: &mut Stage) -> Result<f64> {
    let (connections, kind) = (stage.unpooled(Application), work(stage.lab, QUERY));
    Ok(overload(stage, &connections, kind, 10.0, true))
}

fn pool(stage: &mut Stage) -> Result<f64> {
    let (pool, kind) = (stage.pool(Application, 64), work(stage.lab, QUERY));
    Ok(overload(stage, &pool, kind, 3.0, false))
}

/// A pool asks for four times the reads that the disk can do.
fn slow_disk(stage: &mut Stage) -> Result<f64> {
    let _evicted = Pages::existing(stage.lab)?.keep_evicted()?;
    stage.capacity = f64::from(READS_PER_SECOND / READS_PER_QUERY);
    let sql = Pages::query(PAGES);
    let pool = stage.pool(Application, 64);
    stage.lab.throttle_reads(READS_PER_SECOND)?;
    Ok(overload(stage, &pool, RequestKind::query("read", sql), 4.0, false))
}

fn plan_flip(stage: &mut Stage) -> Result<f64> {
    lose_an_index(stage, bad_query::USUAL)
}

/// The culprit outlasts its clients, which hang up and try again.
fn hang_ups(stage: &mut Stage) -> Result<f64> {
    lose_an_index(stage, BadQuery { lookups: 30, per_second: 20.0, shapes: 1, impatient: true })
}

/// The other statements of the culprit's pool are judged.
fn lose_an_index(stage: &mut Stage, bad: BadQuery) -> Result<f64> {
    let (mut operator, pool) = (stage.lab.connect()?, stage.pool(Application, bad_query::POOL));
    operator.query("DROP INDEX IF EXISTS by_customer")?;
    operator.query(CREATE_INDEX)?;
    let running = bad.start_on(stage.lab, &pool, MAX_SPAN);
    stage.pass_the_calm();
    operator.query(DROP_INDEX)?;
    Ok(stage.in_time(running.others))
}

/// Both are innocent, so the score is the lower of the two.
fn reports(stage: &mut Stage) -> Result<f64> {
    const SESSIONS: usize = 12;
    const LOOKUPS: f64 = 100.0;
    let (own, other) = (stage.pool(Application, 8), stage.pool(Other, SESSIONS));
    let lookups =
        Requests::new(stage.steady(LOOKUPS), [work(stage.lab, LOOKUP)], TOLERANCE * LOOKUP);
    let lookups = lookups.start(&own);
    stage.pass_the_calm();
    let left = stage.capacity * (1.0 - LOOKUPS * LOOKUP.as_secs_f64());
    // More are asked for than fit, so all its sessions are soon busy.
    let reports = Requests::patient(stage.steady(3.0 * left), [work(stage.lab, REPORT)]);
    let reports = stage.goodput(reports.start(&other), left);
    Ok(reports.min(stage.in_time(lookups)))
}

/// Two roles send one query through one pooler, and one of them floods it.
fn tenant(stage: &mut Stage) -> Result<f64> {
    let (own, other) = (stage.pool(Application, 8), stage.pool(Other, 32));
    let kind = work(stage.lab, TENANT_QUERY);
    let quiet =
        Requests::new(stage.steady(30.0), [kind.clone()], TOLERANCE * TENANT_QUERY).start(&own);
    stage.pass_the_calm();
    let _flood = Requests::new(stage.steady(3.0 * stage.capacity), [kind], DEADLINE).start(&other);
    Ok(stage.in_time(quiet))
}

fn leak(stage: &mut Stage) -> Result<f64> {
    Ok(crowd_out(stage, [Step::Query("BEGIN".into()), Step::Pause(MAX_SPAN)].into()))
}

fn lock(stage: &mut Stage) -> Result<f64> {
    let mut blocker = stage.lab.connect()?;
    blocker.query("BEGIN; LOCK TABLE locked")?;
    Ok(crowd_out(stage, [Step::Query("SELECT FROM locked".into())].into()))
}

/// One host's connections come and never go. Another's short visits are judged.
fn crowd_out(stage: &mut Stage, stay: Vec<Step>) -> f64 {
    let visits = Requests::new(stage.steady(20.0), [work(stage.lab, LOOKUP)], DEADLINE);
    let visits = visits.start(&stage.unpooled(Application));
    stage.pass_the_calm();
    let stays = Requests::patient(stage.steady(100.0), [RequestKind::steps("stay", stay)]);
    let _stays = stays.start(&stage.unpooled(Other));
    stage.in_time(visits)
}

/// After a failover, a pool that is half loaded fills again all at once. Each connection has work
/// of its own to do first, and is dropped by a request that times out on it.
fn reconnects(stage: &mut Stage) -> Result<f64> {
    const POOL: usize = 80;
    let (clients, destination) = stage.clients(Application);
    let pool = Connections::emptied(clients, destination, POOL, &stage.lab.cpu_query(QUERY));
    let kind = work(stage.lab, TENANT_QUERY);
    let start =
        |arrivals| Requests::new(arrivals, [kind.clone()], DEADLINE).impatient().start(&pool);
    stage.pass_the_calm();
    let _backlog = start(Arrivals::Burst(POOL));
    let traffic = start(stage.steady(0.5 * stage.capacity));
    Ok(stage.in_time(traffic))
}
