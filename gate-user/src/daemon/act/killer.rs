//! The thread that stops MariaDB's and MySQL's reads. It takes the place of PostgreSQL's probe: it
//! finds each statement soon after its start, judges it by the same table, and kills what is not
//! admitted, once that has been planned.
//!
//! MariaDB's kill names the statement, so it does not matter how late it comes. MySQL's names the
//! connection, so that connection's next request is held back until the kill has been answered.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use anyhow::Result;
use gate_common::{
    origin::Match,
    shape::Kind,
    statements::{Backend, Clock, Request},
    task::{Activity, Task},
    time::Nanos,
};

use crate::{
    admission::{Backoff, Bucket, TICK},
    daemon::sense::labels::application_hash,
    kernel::{
        clock::Now,
        privileges::{self, Urgency},
        table::{SharedStatements, SharedTable, Starts},
    },
    servers::mysql::{Admin, Glance, Layout, Victim},
};

/// The time that a thread is given to read a request. A statement that is to be killed wastes it.
const HEAD_START: Duration = Duration::from_micros(80);
/// The longest that a round waits for a start to be announced. On a Unix socket none is, so after a
/// kill there the rounds come quickly for a while, as they do while a request is held back.
const CALM_PAUSE: Duration = Duration::from_millis(5);
const ALERT_PAUSE: Duration = Duration::from_micros(400);
/// While a thread is slow to begin, or plans a statement that is to be killed.
const PLANNING_PAUSE: Duration = Duration::from_micros(60);
const ALERT_FOR: Nanos = Nanos::millis(1000);
/// The most of a CPU that the thread takes, however busy the server is, and over how long.
const MAX_CPUS: f64 = 0.15;
const AVERAGED_OVER: Duration = Duration::from_millis(50);
/// While there is nothing to judge, the connection is checked this often.
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// So many kills, and their answers, fit in the socket's buffers.
const MAX_UNANSWERED: usize = 128;
/// After a failed login. The server logs each one, and may count them against the account.
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

/// The watch thread's end. Dropping it ends the thread, and its connection.
pub struct Killer {
    orders: Arc<Mutex<Orders>>,
    thread: Thread,
    pub option_file: Option<PathBuf>,
}

/// The thread holds the lock for each round, and never while it waits for the server.
#[derive(Default)]
struct Orders {
    /// The threads whose statements are to be judged. None while nothing is.
    pids: Option<Vec<u32>>,
    is_stopping: bool,
    is_connected: bool,
    trouble: Option<String>,
}

impl Killer {
    pub fn start(
        layout: Layout,
        option_file: Option<&Path>,
        tasks: SharedTable,
        table: Arc<SharedStatements>,
        starts: Arc<Mutex<Starts>>,
    ) -> Result<Self> {
        let (orders, option_file) = (Arc::default(), option_file.map(PathBuf::from));
        let worker = Worker {
            layout,
            option_file: option_file.clone(),
            tasks,
            table,
            starts,
            orders: Arc::clone(&orders),
        };
        let thread = thread::Builder::new().name("killer".into()).spawn(move || worker.run())?;
        Ok(Self { orders, thread: thread.thread().clone(), option_file })
    }

    /// With None, the table is left alone from this call's return on. True if statements are judged.
    pub fn judge(&self, pids: Option<Vec<u32>>) -> bool {
        let mut orders = self.orders.lock().unwrap();
        let pids = pids.filter(|_| orders.is_connected);
        if orders.pids.is_none() && pids.is_some() {
            self.thread.unpark();
        }
        orders.pids = pids;
        orders.pids.is_some()
    }

    /// Why it has no connection.
    pub fn trouble(&self) -> Option<String> {
        self.orders.lock().unwrap().trouble.clone()
    }
}

impl Drop for Killer {
    fn drop(&mut self) {
        *self.orders.lock().unwrap() = Orders { is_stopping: true, ..Orders::default() };
        self.thread.unpark();
    }
}

struct Worker {
    layout: Layout,
    option_file: Option<PathBuf>,
    tasks: SharedTable,
    table: Arc<SharedStatements>,
    starts: Arc<Mutex<Starts>>,
    orders: Arc<Mutex<Orders>>,
}

/// What is known of one of the server's threads.
#[derive(Default)]
struct Watched {
    /// Its CPU time at the last look.
    cpu: Nanos,
    /// The part of that which statements were seen to use. One that is seen only once is charged
    /// nothing, or it would pay for all those that are too short to be seen.
    charged: Nanos,
    statement: Option<Running>,
}

struct Running {
    /// The server's number for it, or else its request's.
    id: u64,
    glance: Glance,
    text: Vec<u8>,
    has_lasted: bool,
    /// None if it is exempt.
    may_kill_from: Option<Nanos>,
    /// It is to be killed once it runs.
    is_doomed: bool,
}

impl Worker {
    fn run(self) {
        privileges::schedule(Urgency::Ahead);
        let mut retry = RETRY;
        loop {
            let admin = Admin::connect(&self.layout, self.option_file.as_deref());
            if admin.is_ok() {
                retry.reset();
            }
            let served = admin.and_then(|admin| self.serve(admin));
            self.tasks.held().release_all();
            let Err(error) = served else { return };
            let mut orders = self.orders.lock().unwrap();
            (orders.is_connected, orders.trouble) = (false, Some(format!("{error:#}")));
            drop(orders);
            thread::park_timeout(retry.take());
            if self.orders.lock().unwrap().is_stopping {
                return;
            }
        }
    }

    /// Returns once it is told to stop.
    fn serve(&self, mut admin: Admin) -> Result<()> {
        let (mut watched, mut alert_until) = (HashMap::new(), Nanos(0));
        let mut budget = Bucket::full(MAX_CPUS, AVERAGED_OVER, Instant::now());
        loop {
            admin.take_answers()?.into_iter().for_each(|pid| self.tasks.held().release(pid));
            let (now, room) = (Now::read(), MAX_UNANSWERED.saturating_sub(admin.unanswered()));
            let mut orders = self.orders.lock().unwrap();
            if orders.is_stopping {
                return Ok(());
            }
            (orders.is_connected, orders.trouble) = (true, None);
            let Some(pids) = &orders.pids else {
                drop(orders);
                watched.clear();
                thread::park_timeout(if admin.unanswered() > 0 { CALM_PAUSE } else { IDLE_PAUSE });
                continue;
            };
            if watched.len() > 2 * pids.len() {
                watched.retain(|&pid, _| self.tasks.tasks().get(pid).is_some());
            }
            let (mut doomed, mut pause) = (Vec::new(), CALM_PAUSE);
            let mut tasks =
                Vec::from_iter(pids.iter().filter_map(|&pid| self.tasks.tasks().get(pid)));
            // A statement that has ended makes room for one that has begun.
            tasks.sort_by_cached_key(|task| task.activity() != Activity::Asleep);
            for task in tasks {
                let watched: &mut Watched = watched.entry(task.pid()).or_default();
                let has_run = task.cpu(now.stamp) != watched.cpu;
                if doomed.len() < room
                    && let Some(victim) = self.follow(task, watched, now.stamp)
                {
                    doomed.push((task.pid(), victim));
                    if !task.is_unanswered() {
                        alert_until = Nanos(now.stamp.0 + ALERT_FOR.0);
                    }
                }
                pause = pause.min(match &watched.statement {
                    Some(running) if has_run && running.is_doomed => PLANNING_PAUSE,
                    None if has_run && task.is_unanswered() => PLANNING_PAUSE,
                    _ => CALM_PAUSE,
                });
            }
            drop(orders);
            if !doomed.is_empty() {
                admin.kill(&doomed)?;
            }
            if now.stamp < alert_until || admin.unanswered() > 0 && !self.layout.has_query_ids() {
                pause = pause.min(ALERT_PAUSE);
            }
            budget.charge(now.instant.elapsed(), Instant::now());
            thread::sleep(AVERAGED_OVER.mul_f64((-budget.level()).max(0.0)));
            if self.starts.lock().unwrap().wait(pause) {
                thread::sleep(HEAD_START);
            }
        }
    }

    /// Gives what to kill now, if anything.
    fn follow(&self, task: &Task, watched: &mut Watched, now: Nanos) -> Option<Victim> {
        let has_run = task.cpu(now) != watched.cpu;
        if has_run {
            self.look(task, watched, now);
        }
        let running = watched.statement.as_mut()?;
        running.may_kill_from.filter(|&from| from <= now)?;
        let is_ordered = self.backend(task).is_some_and(|it| self.table.take_order(it, now));
        running.is_doomed |= is_ordered;
        let victim =
            (running.is_doomed && (has_run || is_ordered)).then(|| self.aim(task, running))??;
        // The next tick may still find it on its way out.
        running.may_kill_from = Some(Nanos(now.0 + Nanos::from(2 * TICK).0));
        running.is_doomed = false;
        Some(victim)
    }

    /// None while a kill would not be safe.
    fn aim(&self, task: &Task, running: &Running) -> Option<Victim> {
        let is_running = || self.layout.is_running(&running.glance, &running.text);
        if self.layout.has_query_ids() {
            return is_running().then_some(Victim::Statement(running.id));
        }
        // It is seen to run after the hold is set, so its client's next request comes after that too.
        let held = self.tasks.held();
        held.hold(task.pid()).then_some(())?;
        let is_safe = is_running();
        if !is_safe {
            held.release(task.pid());
        }
        is_safe.then_some(Victim::Connection(running.glance.connection_id))
    }

    fn backend(&self, task: &Task) -> Option<&Backend> {
        self.table.backends.get(task.pid().into())
    }

    /// Tells the table of a statement's end and of a new one's start.
    fn look(&self, task: &Task, watched: &mut Watched, now: Nanos) -> Option<()> {
        let used = task.cpu(now).since(std::mem::replace(&mut watched.cpu, task.cpu(now)));
        let glance = self.layout.glance(task.pid()).filter(Glance::has_statement);
        let has_ids = self.layout.has_query_ids();
        let id_of = |glance: Glance| if has_ids { glance.query_id } else { task.requests() };
        if let Some(running) = &mut watched.statement {
            let goes_on = glance == Some(running.glance) && id_of(running.glance) == running.id;
            running.has_lasted |= goes_on;
            watched.charged.0 += if running.has_lasted { used.0 } else { 0 };
            if goes_on {
                return None;
            }
        }
        let clock = Clock { now, cpu: watched.charged, waited: task.waited(now) };
        if let (Some(_), Some(backend)) = (watched.statement.take(), self.backend(task)) {
            self.table.rest(backend, 0, clock);
        }
        let glance = glance?;
        let text = self.layout.statement(&glance).filter(|it| self.layout.confirms(&glance, it))?;
        // Only a request that came by the gated port can be held back.
        let request = self.request(&glance, &text, has_ids || task.is_unanswered());
        let place = self.table.enrol(task.pid(), glance.connection_id)?;
        watched.statement = Some(Running {
            id: id_of(glance),
            glance,
            text,
            has_lasted: false,
            may_kill_from: (request.kind != Kind::Exempt).then_some(now),
            is_doomed: !self.table.admit(&self.table.backends.at(place).value, &request, clock),
        });
        Some(())
    }

    fn request(&self, glance: &Glance, text: &[u8], can_aim: bool) -> Request {
        let statement = self.layout.parse(glance, text);
        let tagged = statement.tags.iter().map(|&tag| self.table.label(tag).class);
        Request {
            state: 0,
            shape: statement.id,
            kind: if can_aim { statement.kind } else { Kind::Exempt },
            tagged: tagged.fold(Match::NONE, Match::min),
            application: application_hash(b""),
        }
    }
}
