//! A database whose tasks share its CPUs by weight, behind a [`Gate`].

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use gate_common::{
    admit::{self, Env},
    origin::{ClassId, ClientId, Match, Origin},
    record::{RecordId, State},
    slots::Lane,
    task::{Pause, QUANTUM},
    time::Nanos,
    wire::Status,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::hooks::{Kernel, Socket};
use crate::{
    admission::{self, *},
    daemon::{
        act::{self, sweep::sweep},
        classes::Classes,
        sense::{
            census::{Census, Roster},
            counters::{Counters, Reading},
        },
    },
    kernel::{table::SharedTable, weight},
    servers::Role,
};

pub const STEP: Duration = Duration::from_micros(500);
const STEPS_PER_ROUND: u32 = 10;
/// What a verdict costs the database's CPUs, as measured. The grant thread bears all of a grant's
/// price and a quarter of a refusal's, and has one CPU at most.
const GRANT: Duration = Duration::from_micros(59);
const REFUSAL: Duration = Duration::from_micros(131);
/// What the kernel spends on a SYN that it rejects.
const REJECTION: Duration = Duration::from_micros(3);

/// The classes that a job may have, by their ids.
const CLASSES: &str = "name = 'sim'\nport = 1
    class = [{ name = 'first', priority = 0 }, { name = 'last', priority = 100 },
             { name = 'elastic', elastic = true }]";
pub const ELASTIC: ClassId = ClassId(3);

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub valve: Valve,
    pub class: ClassId,
    /// Before each statement, its client thinks. The statement sleeps first, and then works.
    pub think: Duration,
    pub sleep: Duration,
    pub cpu: Duration,
    /// Its client keeps the connection, and sends the same again as soon as it is answered.
    pub pooled: bool,
}

impl Job {
    pub fn connection(cpu: Duration) -> Self {
        let (valve, class, think, sleep) = Default::default();
        Self { valve, class, think, sleep, cpu, pooled: false }
    }

    pub fn pooled(cpu: Duration) -> Self {
        Self { pooled: true, ..Self::connection(cpu) }
    }

    pub fn from(self, client: u64, priority: i64, wait: Wait) -> Self {
        let class =
            ClassId([0, 100].iter().position(|&it| it == priority).map_or(0, |at| at as u8 + 1));
        let valve =
            Valve { client: ClientId(client), priority: priority.try_into().unwrap(), wait };
        Self { valve, class, ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Connecting,
    Thinking { until: Instant },
    Asking,
    Sleeping { until: Instant },
    Working { used: Duration, cpu: Duration },
}

struct Session {
    job: Job,
    socket: Socket,
    phase: Phase,
    /// When its client began to wait, leaving out its own thinking.
    since: Instant,
    gave_up: bool,
}

/// One tick of the past.
#[derive(Clone, Debug, Default)]
pub struct Tick {
    pub offered: u64,
    pub latencies: Vec<Duration>,
    pub refusals: Vec<Duration>,
    /// The client of each of the latencies, and of each of the refusals.
    pub answered: Vec<u64>,
    pub refused: Vec<u64>,
    pub gave_up: u64,
    pub limit: u32,
    pub waiters: usize,
    pub working: usize,
    pub stretch: f64,
    /// The CPU time of the daemon's verdicts.
    pub daemon: Duration,
    pub state: admission::State,
}

pub struct Sim {
    pub gate: Gate<RecordId>,
    pub now: Instant,
    /// Busy tasks of the database's own, and of a neighbour.
    pub own_tasks: u32,
    pub neighbours: u32,
    /// It accepts one connection at a time, and serves it to its end.
    pub serial: bool,
    /// Without it no weight is lowered, as where the scheduler is not traced.
    pub yields: bool,
    /// Changes each observation.
    pub tamper: fn(&mut Observation),
    /// Clients give up after waiting this long.
    pub patience: Duration,
    pub ticks: Vec<Tick>,
    kernel: Kernel,
    classes: Arc<Classes>,
    counters: Counters,
    census: Census,
    roster: Option<Roster>,
    sessions: Vec<Session>,
    parked: HashMap<RecordId, Session>,
    next_pid: u32,
    steps: u32,
    /// Verdicts' prices that the CPUs, and the grant thread, have yet to pay.
    owed: Duration,
    thread_owes: Duration,
    load: Load,
    neighbours_ran: Duration,
    tick: Tick,
    rng: SmallRng,
}

impl Sim {
    pub fn new(cpus: f64) -> Self {
        Self::with(Policy::default(), cpus, 1)
    }

    pub fn with(policy: Policy, cpus: f64, seed: u64) -> Self {
        let (now, classes) = (Instant::now(), Classes::new(toml::from_str(CLASSES).unwrap()));
        let kernel = Kernel { table: SharedTable::detached(), now: Nanos::millis(100_000).into() };
        for class in classes.iter() {
            let place = classes.place_of(class.id);
            kernel.table.set_class(class.id, place, class.treatment(), class.elastic);
        }
        let gate = Gate::new(policy, cpus, now);
        act::publish(gate.plan(), &kernel.table);
        kernel.table.beat(kernel.now());
        Self {
            gate,
            now,
            own_tasks: 0,
            neighbours: 0,
            serial: false,
            yields: true,
            tamper: |_| {},
            patience: Duration::MAX,
            ticks: Vec::new(),
            kernel,
            classes: classes.into(),
            counters: Counters::default(),
            census: Census::default(),
            roster: None,
            sessions: Vec::new(),
            parked: HashMap::new(),
            next_pid: 0,
            steps: 0,
            owed: Duration::ZERO,
            thread_owes: Duration::ZERO,
            load: Load { elapsed: Duration::ZERO, ..Load::idle(cpus) },
            neighbours_ran: Duration::ZERO,
            tick: Tick::default(),
            rng: SmallRng::seed_from_u64(seed),
        }
    }

    /// With clients that give up after a second.
    pub fn impatient(self) -> Self {
        Self { patience: millis(1000), ..self }
    }

    pub fn waiters(&self) -> usize {
        self.parked.len()
    }

    pub fn failed_open(&self) -> u64 {
        self.kernel.table.stats(0).fail_open.iter().map(|count| count.get()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.parked.is_empty() && self.holders() == [0; Lane::COUNT]
    }

    fn holders(&self) -> [u32; Lane::COUNT] {
        Lane::ALL.map(|lane| self.kernel.table.slots(lane).count().holders)
    }

    pub fn burst(&mut self, job: Job, count: usize) {
        for _ in 0..count {
            self.tick.offered += 1;
            let origin =
                Origin::new(job.valve.client, self.classes.place_of(job.class), Match::NONE);
            let rejects = self.kernel.table.rejects().is_in_use();
            if rejects && admit::is_rejected(&self.kernel, origin, self.rng.random()) {
                self.owed += REJECTION;
                self.tick.refusals.push(Duration::ZERO);
                self.tick.refused.push(job.valve.client.0);
                continue;
            }
            self.next_pid += 1;
            let mut socket = Socket::new(self.next_pid, origin);
            let parked = socket.syn(&self.kernel);
            let (phase, since) = (Phase::Connecting, self.now);
            self.park_or_go_on(Session { job, socket, phase, since, gave_up: false }, parked);
        }
    }

    /// Poisson arrivals at a multiple of what the CPUs can finish. Gives the ticks that it lasted.
    pub fn offer(&mut self, job: Job, times_capacity: f64, seconds: f64) -> &[Tick] {
        self.mix(&[(job, times_capacity)], seconds)
    }

    /// Several such streams at once.
    pub fn mix(&mut self, streams: &[(Job, f64)], seconds: f64) -> &[Tick] {
        let first = self.ticks.len();
        let mut next: Vec<_> = streams.iter().map(|_| self.gap()).collect();
        for _ in 0..(seconds / STEP.as_secs_f64()).round() as u32 {
            for (&(job, times_capacity), next) in streams.iter().zip(&mut next) {
                *next -= times_capacity * self.load.cpus * STEP.div_duration_f64(job.cpu);
                while *next < 0.0 {
                    self.burst(job, 1);
                    *next += self.gap();
                }
            }
            self.step();
        }
        &self.ticks[first..]
    }

    pub fn run(&mut self, seconds: f64) -> &[Tick] {
        self.mix(&[], seconds)
    }

    /// Exponential, with a mean of one.
    fn gap(&mut self) -> f64 {
        -(1.0 - self.rng.random::<f64>()).ln()
    }

    fn park_or_go_on(&mut self, session: Session, parked: Option<RecordId>) {
        let Some(id) = parked else { return self.go_on(session) };
        let waiter = Waiter { since: self.now, valve: session.job.valve, item: id };
        self.gate.arrive(self.kernel.table.find(id).unwrap().lane(), waiter, self.now);
        self.parked.insert(id, session);
    }

    /// Its SYN or its request reaches the server.
    fn go_on(&mut self, mut session: Session) {
        if session.phase == Phase::Asking {
            // Or sleepers would all wake in step.
            let sleep = session.job.sleep.mul_f64(self.rng.random_range(0.5..1.5));
            session.phase = Phase::Sleeping { until: self.now + sleep };
        } else if self.now - session.since >= self.patience {
            self.tick.gave_up += 1;
            return session.socket.reset(&self.kernel);
        } else {
            session.socket.log_in(&self.kernel);
            session.socket.task(&self.kernel).unwrap().role.set(Role::Backend.into());
            session.phase = Phase::Thinking { until: self.now + session.job.think };
            session.since += session.job.think;
        }
        self.sessions.push(session);
    }

    fn step(&mut self) {
        (self.now, self.steps) = (self.now + STEP, self.steps + 1);
        self.kernel.now.set(Nanos(self.kernel.now().0 + STEP.as_nanos() as u64));
        self.kernel.table.beat(self.kernel.now());
        self.work();
        for session in std::mem::take(&mut self.sessions) {
            self.move_on(session);
        }
        if self.load.elapsed >= TICK {
            self.observe();
        } else if self.steps.is_multiple_of(STEPS_PER_ROUND) && !self.parked.is_empty() {
            self.sweep();
        }
        self.gate.charge_elastic(self.counters.elastic_cpu(&self.kernel.table), self.now);
        self.thread_owes = self.thread_owes.saturating_sub(STEP);
        Lane::ALL.into_iter().for_each(|lane| self.advance(lane));
    }

    fn weight(&self, session: &Session) -> f64 {
        let weights = &self.gate.plan().weights;
        let tier = || self.roster.as_ref()?.tier(session.socket.pid);
        let tier = (!weights.is_empty()).then(tier).flatten();
        tier.map_or(1.0, |tier| 1.25f64.powi(-i32::from(weight::steps_for(weights.of(tier)))))
    }

    /// Shares one step out by weight. No task can use more than one CPU.
    fn work(&mut self) {
        let is_working = |at: &usize| matches!(self.sessions[*at].phase, Phase::Working { .. });
        let mut working = Vec::from_iter((0..self.sessions.len()).filter(is_working));
        self.tick.working = self.tick.working.max(working.len());
        if self.serial {
            self.load.unaccepted += STEP * working.drain(working.len().min(1)..).count() as u32;
        }
        let mut working =
            Vec::from_iter(working.into_iter().map(|at| (at, self.weight(&self.sessions[at]))));
        working.sort_by(|a, b| b.1.total_cmp(&a.1));
        let paid = self.owed.min(STEP.mul_f64(self.load.cpus));
        self.owed -= paid;
        let mut cpus = self.load.cpus - paid.div_duration_f64(STEP);
        let mut weights = working.iter().map(|it| it.1).sum::<f64>()
            + f64::from(self.own_tasks + self.neighbours);
        let mut take = |weight: f64| {
            let share = (cpus * weight / weights).clamp(0.0, 1.0);
            (cpus, weights) = (cpus - share, weights - weight);
            STEP.mul_f64(share)
        };
        self.neighbours_ran += (0..self.neighbours).map(|_| take(1.0)).sum::<Duration>();
        let mut ran: Duration = (0..self.own_tasks).map(|_| take(1.0)).sum();
        for &(at, weight) in &working {
            let (session, share) = (&mut self.sessions[at], take(weight));
            let Phase::Working { used, cpu } = &mut session.phase else { unreachable!() };
            let before = std::mem::replace(used, *used + share);
            ran += share;
            session.socket.cpu.0 += share.min(*cpu - before).as_nanos() as u64;
            if (before..=before + share).contains(&QUANTUM.duration()) {
                session.socket.task(&self.kernel).inspect(|task| {
                    task.pause(Pause::Preempted, session.socket.cpu, self.kernel.now());
                });
            }
        }
        self.load.elapsed += STEP;
        self.load.ran += ran;
        self.load.waited += (STEP * (working.len() as u32 + self.own_tasks)).saturating_sub(ran);
    }

    fn move_on(&mut self, mut session: Session) {
        let (kernel, waited) = (&self.kernel, self.now.saturating_duration_since(session.since));
        if waited >= self.patience && !std::mem::replace(&mut session.gave_up, true) {
            session.socket.hang_up(kernel);
        }
        if matches!(session.phase, Phase::Thinking { until } if until <= self.now) {
            session.phase = Phase::Asking;
            let parked = session.socket.ask(kernel);
            return self.park_or_go_on(session, parked);
        }
        if matches!(session.phase, Phase::Sleeping { until } if until <= self.now) {
            // Or a pool's statements would all end in step.
            let varies = if session.job.pooled { self.rng.random_range(0.8..1.2) } else { 1.0 };
            session.phase =
                Phase::Working { used: Duration::ZERO, cpu: session.job.cpu.mul_f64(varies) };
            session.socket.task(kernel).inspect(|task| task.wake(kernel.now()));
            kernel.table.tasks().stir(session.socket.pid);
        }
        if matches!(session.phase, Phase::Working { used, cpu } if used >= cpu) {
            session.socket.answer(Status::Idle, kernel);
            let cpu = session.socket.cpu;
            session
                .socket
                .task(kernel)
                .inspect(|task| _ = task.pause(Pause::Sleep, cpu, kernel.now()));
            kernel.table.tasks().stir(session.socket.pid);
            if session.gave_up {
                self.tick.gave_up += 1;
            } else {
                self.tick.latencies.push(waited);
                self.tick.answered.push(session.job.valve.client.0);
            }
            if session.gave_up || !session.job.pooled {
                return session.socket.close(kernel);
            }
            session.since = self.now + session.job.think.mul_f64(self.rng.random_range(0.5..1.5));
            session.phase = Phase::Thinking { until: session.since };
        }
        self.sessions.push(session);
    }

    fn advance(&mut self, lane: Lane) {
        while self.thread_owes < STEP
            && let Some((waiter, verdict)) =
                self.gate.advance(lane, self.kernel.table.slots(lane).count().holders, self.now)
        {
            let (session, table) =
                (self.parked.remove(&waiter.item).unwrap(), self.kernel.table.clone());
            let entry = || table.find(waiter.item).unwrap();
            if verdict == Verdict::Shed {
                assert_eq!(lane, Lane::Newcomers, "only new connections are ever shed");
                entry().shift(State::Free);
                (self.owed, self.thread_owes) =
                    (self.owed + REFUSAL, self.thread_owes + REFUSAL / 4);
                self.tick.daemon += REFUSAL;
                self.tick.refusals.push(self.now - waiter.since);
                self.tick.refused.push(session.job.valve.client.0);
                continue;
            }
            (self.owed, self.thread_owes) = (self.owed + GRANT, self.thread_owes + GRANT);
            self.tick.daemon += GRANT;
            assert!(entry().end_wait(State::Granted, self.kernel.now()));
            assert!(!admit::is_still_parked(&self.kernel, &entry()));
            self.go_on(session);
        }
    }

    fn sweep(&self) -> u32 {
        let sleepers = self.sessions.iter().filter(|it| matches!(it.phase, Phase::Sleeping { .. }));
        let sleep = |pid| sleepers.clone().any(|it| it.socket.pid == pid).then_some(Sleep::Other);
        sweep(&self.kernel.table, &self.gate, sleep, self.kernel.now())
    }

    fn observe(&mut self) {
        let (table, now, cpus) = (&self.kernel.table, self.kernel.now(), self.load.cpus);
        let load =
            std::mem::replace(&mut self.load, Load { elapsed: Duration::ZERO, ..Load::idle(cpus) });
        let roster = self.census.take(table, &self.classes, 0, now);
        let mut contenders =
            roster.contenders(load.elapsed, std::mem::take(&mut self.neighbours_ran));
        contenders.own += f64::from(self.own_tasks);
        let reading = Reading {
            disk: None,
            load,
            contenders: if self.yields && !self.serial {
                contenders
            } else {
                Contenders::default()
            },
            blocked: roster.blocked(),
            elastic_share: 0.1,
            cancels_work: true,
            spared: Some(Vec::new()),
            hooks_moved: false,
        };
        let (holders, lapsed) = (self.holders(), self.sweep());
        let mut seen = self.counters.observe(table, reading, holders, lapsed, now);
        (self.tamper)(&mut seen);
        let plan = self.gate.tick(&seen, self.now);
        act::publish(plan, table);
        self.roster = Some(roster);
        self.ticks.push(Tick {
            limit: plan.limit,
            waiters: self.parked.len(),
            stretch: load.stretch(),
            state: plan.state,
            ..std::mem::take(&mut self.tick)
        });
    }
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn shed(ticks: &[Tick]) -> usize {
    ticks.iter().map(|tick| tick.refusals.len()).sum()
}

/// Answers within the deadline, as a share of what the CPUs could finish.
pub fn goodput(ticks: &[Tick], job: Job, cpus: f64, deadline: Duration) -> f64 {
    let latencies = ticks.iter().flat_map(|tick| &tick.latencies);
    let good = latencies.filter(|&&latency| latency <= deadline).count();
    good as f64 * job.cpu.div_duration_f64(TICK) / (ticks.len() as f64 * cpus)
}

/// One client's latencies, the least first.
pub fn latencies(ticks: &[Tick], client: u64) -> Vec<Duration> {
    let answers = ticks.iter().flat_map(|tick| tick.answered.iter().zip(&tick.latencies));
    let mut own = Vec::from_iter(answers.filter(|it| *it.0 == client).map(|it| *it.1));
    own.sort();
    own
}

pub fn p99(sorted: &[Duration]) -> Duration {
    sorted[sorted.len() * 99 / 100]
}

pub fn fixed(limit: u32) -> Policy {
    Policy { limit: Limit::Fixed(limit.try_into().unwrap()), ..Policy::default() }
}

/// As good as no gate.
pub fn observing() -> Policy {
    Policy { mode: Mode::Observe, ..Policy::default() }
}
