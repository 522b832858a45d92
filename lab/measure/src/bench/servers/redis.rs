//! Redis: redis-benchmark, slow commands, and work that is not its serving thread's.

use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lab::{
    Lab,
    client::{Arrivals, Connections, Pool, RequestKind, Requests, Step},
    place::Place,
    process::{Process, Run},
    wait,
};

use super::{SECONDS, Speed, speed_rows};
use crate::bench::{
    Bench, WARM_UP,
    front::Front,
    row::{Row, Target, percentile},
};

const BLOCKED: usize = 100;

const KEYS: &str = "KEYS key:1234*";
const GET: &str = "GET key:1";

/// Beside clients that block for ever.
pub fn measure(bench: &mut Bench, pipeline: u32) -> Result<Vec<Row>> {
    // It takes a count and not a time, so a trial finds the count.
    let trial = run(&bench.lab, pipeline, 20_000 * u64::from(pipeline))?;
    let requests = (trial.per_second * bench.span(SECONDS).as_secs_f64()) as u64;
    let pairs = bench.compare(|lab| {
        let blocked = Pool::looping(lab, BLOCKED, "BLPOP nothing 0".into())?;
        wait::until("the clients block", || {
            Ok(lab.ask("INFO clients")?.concat().contains(&format!("blocked_clients:{BLOCKED}")))
        })?;
        let speed = run(lab, pipeline, requests)?;
        blocked.abandon()?;
        Ok(speed)
    })?;
    Ok(speed_rows(&pairs))
}

fn run(lab: &Lab, pipeline: u32, requests: u64) -> Result<Speed> {
    let report = lab
        .redis_tool("redis-benchmark")
        .args(["--csv", "-t", "set", "-P", &pipeline.to_string(), "-n", &requests.to_string()])
        .run()?
        .replace('"', "");
    let (names, values) = report.trim().split_once('\n').unwrap_or_default();
    let column = |wanted| -> Result<f64> {
        let found = names.split(',').zip(values.split(',')).find(|(name, _)| *name == wanted);
        Ok(found.with_context(|| format!("no {wanted} in {report}"))?.1.parse()?)
    };
    Ok(Speed { per_second: column("rps")?, p99_millis: column("p99_latency_ms")? })
}

/// Each pool's commands a second, and their p99. Four connections loop `KEYS`, and `getters` loop `GET`.
fn keys_beside(lab: &Lab, getters: usize, span: Duration) -> Result<[Speed; 2]> {
    lab.fill_redis(200_000)?;
    let pools = [Pool::looping(lab, 4, KEYS.into())?, Pool::looping(lab, getters, GET.into())?];
    let start = Instant::now() + 2 * WARM_UP;
    thread::sleep(2 * WARM_UP + span);
    let speed = |pool: Pool| {
        let latencies = pool.stop_since(start)?;
        let per_second = latencies.count() as f64 / start.elapsed().as_secs_f64();
        anyhow::Ok(Speed { per_second, p99_millis: percentile(&latencies, 99) })
    };
    // The quick ones stop first, or they would have the server to themselves.
    let [slow, quick] = pools;
    let quick = speed(quick)?;
    Ok([speed(slow)?, quick])
}

pub fn keys_beside_gets(bench: &mut Bench) -> Result<Vec<Row>> {
    let span = bench.span(SECONDS);
    let pairs = bench.compare(|lab| keys_beside(lab, 1, span))?;
    Ok(vec![
        Row::compare("GET, /s", &pairs, |it| it[1].per_second, Target::AtLeast(50.0)),
        Row::compare("GET p99, ms", &pairs, |it| it[1].p99_millis, Target::None),
        Row::compare("KEYS, /s", &pairs, |it| it[0].per_second, Target::None),
    ])
}

pub fn keys_alone(bench: &mut Bench) -> Result<Vec<Row>> {
    let span = bench.span(SECONDS);
    let pairs = bench.compare(|lab| keys_beside(lab, 0, span))?;
    Ok(vec![Row::compare("KEYS, /s", &pairs, |it| it[0].per_second, Target::AtLeast(0.95))])
}

pub fn healthy_with_snapshots(bench: &mut Bench) -> Result<Vec<Row>> {
    bench.lab.fill_redis(3_000_000)?;
    let mut saver = bench.lab.redis_tool("redis-cli");
    let _saver = Process::start(saver.args(["-r", "-1", "-i", "0.01", "BGSAVE"]), bench.lab.dir())?;
    visit_on_two_cpus(bench)
}

/// The I/O threads start only under load.
pub fn healthy_with_io_threads(bench: &mut Bench) -> Result<Vec<Row>> {
    bench.lab.services[0].restart_with(&["--io-threads", "2", "--io-threads-do-reads", "yes"])?;
    let mut load = bench.lab.redis_tool("redis-benchmark");
    let _load = Process::start(load.args(["-t", "get", "-n", "1000000000"]), bench.lab.dir())?;
    visit_on_two_cpus(bench)
}

/// 400 connections a second, each of which makes three GETs 30 ms apart.
fn visit_on_two_cpus(bench: &mut Bench) -> Result<Vec<Row>> {
    let cpus = [&bench.lab.server, &bench.lab.client].map(Place::cpus).concat();
    let cpus = Vec::from_iter(cpus.iter().map(usize::to_string)).join(",");
    let pid = bench.lab.services[0].pid().to_string();
    Command::new("taskset").args(["--all-tasks", "--pid", "--cpu-list", &cpus, &pid]).run()?;
    let (get, pause) = (Step::Query(GET.into()), Step::Pause(Duration::from_millis(30)));
    let visit = RequestKind::steps("visit", [get.clone(), pause.clone(), get.clone(), pause, get]);
    let requests = Requests::patient(Arrivals::steady(400.0, bench.span(5)), [visit]);
    let clients = bench.behind(Front::Gate, |lab| {
        let connections = Connections::unpooled(&lab.clients, lab.destination());
        Ok(requests.start(&connections).finish()?.total())
    })?;
    Ok(vec![
        Row::absolute("clients", [clients.offered as f64], Target::None),
        Row::absolute("  refused or failed", [clients.unanswered() as f64], Target::AtMost(0.0)),
    ])
}
