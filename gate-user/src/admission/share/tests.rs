//! An application's pool, a server that shares its CPUs evenly, and the sharer between them.

use std::{collections::VecDeque, ops::Range};

use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::*;

const STEP: f64 = 0.0005;
const STEPS_PER_TICK: usize = 200;
const DEADLINE: f64 = 0.5;
const ONSET: f64 = 2.0;

#[derive(Clone)]
struct Stream {
    during: Range<f64>,
    per_second: f64,
    cost: f64,
    /// How long it sleeps before it works.
    sleep: f64,
    tasks: u32,
    writes: bool,
    usage: Usage,
}

/// `load` is in CPUs.
fn stream(key: KeyId, load: f64, cost: f64, during: Range<f64>) -> Stream {
    let usage = Usage { key, is_refusable: true, ..Usage::default() };
    Stream { during, per_second: load / cost, cost, sleep: 0.0, tasks: 1, writes: false, usage }
}

struct Job {
    pid: u32,
    stream: usize,
    arrived: f64,
    started: f64,
    used: f64,
    is_heavy: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Answered,
    Refused,
    Late,
}

#[derive(Default)]
struct Run {
    /// Each request's stream, arrival, end and fate.
    requests: Vec<(usize, f64, f64, Fate)>,
    probed_ticks: usize,
}

impl Run {
    fn count(&self, stream: usize, ended: Range<f64>, fate: Fate) -> f64 {
        let all = self.requests.iter();
        all.filter(|it| it.0 == stream && ended.contains(&it.2) && it.3 == fate).count() as f64
    }

    fn answered_share(&self, stream: usize, arrived: Range<f64>) -> f64 {
        let all = self.requests.iter().filter(|it| it.0 == stream && arrived.contains(&it.1));
        all.clone().filter(|it| it.3 == Fate::Answered).count() as f64 / all.count() as f64
    }

    fn last_refusal(&self) -> f64 {
        self.requests.iter().filter(|it| it.3 == Fate::Refused).map(|it| it.2).fold(0.0, f64::max)
    }
}

fn simulate(streams: &[Stream], pool: usize, cpus: f64, seconds: f64, seed: u64) -> Run {
    let span = Duration::from_secs_f64;
    let fresh = || BTreeMap::from_iter(streams.iter().map(|it| (it.usage.key, it.usage.clone())));
    let (mut rng, mut sharer, mut plan) =
        (SmallRng::seed_from_u64(seed), Sharer::default(), Plan::default());
    let (mut run, mut usage, mut used, mut pid) = (Run::default(), fresh(), 0.0, 0);
    let (mut queue, mut jobs, mut busy) = (VecDeque::new(), Vec::<Job>::new(), 0.0);
    let mut next = Vec::from_iter(streams.iter().map(|it| it.during.start));
    for step in 1..=(seconds / STEP) as usize {
        let now = step as f64 * STEP;
        for (index, stream) in streams.iter().enumerate() {
            while next[index] < now.min(stream.during.end) {
                queue.push_back((index, now));
                next[index] -= (1.0 - rng.random::<f64>()).ln() / stream.per_second;
            }
        }
        while jobs.len() < pool
            && let Some((stream, arrived)) = queue.pop_front()
        {
            let key = streams[stream].usage.key;
            let (limit, usage) = (plan.limits.get(&key), usage.get_mut(&key).unwrap());
            if now - arrived > DEADLINE {
                run.requests.push((stream, arrived, now, Fate::Late));
                continue;
            }
            usage.offered += 1;
            if limit.is_some_and(|limit| {
                jobs.iter().filter(|it| it.is_heavy).count() >= limit.running as usize
            }) {
                usage.refused += 1;
                run.requests.push((stream, arrived, now, Fate::Refused));
            } else {
                pid += 1;
                let is_heavy = limit.is_some();
                jobs.push(Job { pid, stream, arrived, started: now, used: 0.0, is_heavy });
            }
        }
        let tasks = |job: &Job| {
            let stream = &streams[job.stream];
            if now - job.started < stream.sleep { 0 } else { stream.tasks }
        };
        let runnable: u32 = jobs.iter().map(tasks).sum();
        busy += STEP * f64::from(runnable);
        jobs.retain_mut(|job| {
            let work = STEP * f64::from(tasks(job)) * (cpus / f64::from(runnable)).min(1.0);
            (job.used, used) = (job.used + work, used + work);
            let stream = &streams[job.stream];
            if job.used >= stream.cost {
                let usage = usage.get_mut(&stream.usage.key).unwrap();
                if now - job.started < 1.0 {
                    (usage.finished, usage.cpu) = (usage.finished + 1, usage.cpu + span(job.used));
                }
                let fate = if now - job.arrived > DEADLINE { Fate::Late } else { Fate::Answered };
                run.requests.push((job.stream, job.arrived, now, fate));
            }
            job.used < stream.cost
        });
        if step % STEPS_PER_TICK != 0 {
            continue;
        }
        let statements = Vec::from_iter(jobs.iter().map(|job| Statement {
            pid: job.pid,
            key: Some(streams[job.stream].usage.key),
            age: span(now - job.started),
            cpu: span(job.used),
            tasks: tasks(job),
            is_cancellable: !streams[job.stream].writes,
            is_abandoned: false,
        }));
        let counted = std::mem::replace(&mut usage, fresh()).into_values();
        let elapsed = STEP * STEPS_PER_TICK as f64;
        plan = sharer.tick(&Observation {
            elapsed: span(elapsed),
            cpus,
            used: std::mem::take(&mut used) / elapsed,
            runnable,
            mean_runnable: std::mem::take(&mut busy) / elapsed,
            long: jobs.iter().filter(|job| job.used > 0.005).count() as u32,
            statements: &statements,
            usage: &Vec::from_iter(counted.filter(|_| plan.wants_probe)),
        });
        run.probed_ticks += usize::from(plan.wants_probe);
        jobs.retain_mut(|job| {
            job.is_heavy = plan.limits.contains_key(&streams[job.stream].usage.key);
            let is_cancelled = plan.cancels.contains(&job.pid);
            if is_cancelled {
                run.requests.push((job.stream, job.arrived, now, Fate::Refused));
            }
            !is_cancelled
        });
    }
    let unserved = queue.into_iter().filter(|it| seconds - it.1 > DEADLINE);
    run.requests.extend(unserved.map(|(stream, arrived)| (stream, arrived, seconds, Fate::Late)));
    run
}

/// The CPUs' worth of one stream's answers in time, over the five seconds after `from`.
fn goodput(run: &Run, streams: &[Stream], index: usize, from: f64) -> f64 {
    run.count(index, from..from + 5.0, Fate::Answered) * streams[index].cost / 5.0
}

#[test]
fn an_overloaded_pool_keeps_its_goodput() {
    for (cpus, pool) in [(1.0, 16), (1.0, 64), (1.0, 256), (8.0, 128)] {
        for (load, cost) in [(3.0, 0.002), (3.0, 0.02), (3.0, 0.1), (10.0, 0.005), (10.0, 0.1)] {
            let streams = [stream(1, load * cpus, cost, ONSET..9.0)];
            let share = goodput(&simulate(&streams, pool, cpus, 8.0, 1), &streams, 0, 3.0) / cpus;
            assert!(share >= 0.88, "{share} at {load}x of {cost} s, {pool} on {cpus} CPUs");
        }
    }
}

#[test]
fn writes_and_sleepers_keep_their_goodput() {
    let plain = stream(1, 3.0, 0.005, ONSET..9.0);
    for streams in [[Stream { writes: true, ..plain.clone() }], [Stream { sleep: 0.03, ..plain }]] {
        let share = goodput(&simulate(&streams, 64, 1.0, 9.0, 1), &streams, 0, 4.0);
        assert!(share >= 0.85, "{share}");
    }
}

#[test]
fn a_culprit_is_refused_alone_and_only_until_its_cure() {
    const CURE: f64 = 7.0;
    for (cost, tasks) in [(0.03, 1), (0.2, 1), (60.0, 1), (60.0, 3)] {
        for (pool, seed) in [(16, 1), (16, 2), (64, 3), (256, 4)] {
            let streams = [
                stream(1, 0.4, 0.002, 0.0..10.0),
                Stream { tasks, ..stream(2, 50.0 * cost, cost, ONSET..CURE) },
                stream(2, 0.05, 0.001, CURE..10.0),
            ];
            let (run, case) = (simulate(&streams, pool, 1.0, 10.0, seed), (cost, tasks, pool));
            let others = run.answered_share(0, ONSET + 1.0..10.0);
            assert!(others >= 0.99, "{others} in {case:?}");
            assert!(run.last_refusal() < CURE + 1.0, "{} in {case:?}", run.last_refusal());
            if cost < 0.1 {
                assert!(goodput(&run, &streams, 1, ONSET) > 0.35, "{case:?}");
            }
        }
    }
}

#[test]
fn a_rare_slow_statement_cannot_fill_the_pool() {
    let streams = [stream(1, 0.3, 0.002, 0.0..30.0), stream(2, 60.0, 60.0, 0.0..30.0)];
    let others = simulate(&streams, 16, 1.0, 30.0, 1).answered_share(0, 0.0..30.0);
    assert!(others >= 0.99, "{others}");
}

#[test]
fn the_least_important_is_refused_first_and_some_never() {
    let with = |priority, is_refusable, stream: Stream| {
        let priority = Priority::try_from(priority).unwrap();
        Stream { usage: Usage { priority, is_refusable, ..stream.usage.clone() }, ..stream }
    };
    let streams = [
        with(10, true, stream(1, 0.6, 0.005, 0.0..8.0)),
        with(90, true, stream(2, 0.5, 0.005, ONSET..8.0)),
        with(90, true, stream(3, 0.5, 0.005, ONSET..8.0)),
        with(90, false, stream(4, 0.05, 0.005, 0.0..8.0)),
    ];
    let run = simulate(&streams, 64, 1.0, 8.0, 1);
    let shares = [0, 1, 2, 3].map(|stream| run.answered_share(stream, 4.0..8.0));
    assert!(shares[0] > 0.98 && shares[3] > 0.98 && shares[1].max(shares[2]) < 0.6, "{shares:?}");
}

#[test]
fn chance_is_seldom_taken_for_overload() {
    // The longer the statements, the longer a chance queue stands, and the more it is like a real one.
    for (cost, pool, max_alarms) in [(0.002, 16, 0), (0.005, 64, 0), (0.005, 16, 2), (0.02, 64, 3)]
    {
        let streams = [stream(1, 0.8, cost, 0.0..20.0)];
        let runs = Vec::from_iter((0..10).map(|seed| simulate(&streams, pool, 1.0, 20.0, seed)));
        let alarms = runs.iter().filter(|run| run.last_refusal() > 0.0).count();
        assert!(alarms <= max_alarms, "{alarms} alarms in 200 s of {cost} s on {pool}");
    }
}

#[test]
fn statements_too_cheap_to_refuse_are_left_alone_and_the_probe_rests() {
    let run = simulate(&[stream(1, 3.0, 0.00005, 0.0..12.0)], 32, 1.0, 12.0, 1);
    assert_eq!(run.last_refusal(), 0.0);
    // A look of a second, before and after its rest.
    assert!(run.probed_ticks <= 20, "{}", run.probed_ticks);
}
