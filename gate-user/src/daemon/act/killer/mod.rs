//! The thread that stops MariaDB's and MySQL's reads. It takes the place of PostgreSQL's probe: it
//! finds each statement soon after its start, judges it by the same table, and kills what is not
//! admitted, once that has been planned.
//!
//! MariaDB's kill names the statement, so it does not matter how late it comes. MySQL's names the
//! connection, so that connection's next request is held back until the kill has been answered.

mod judge;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use anyhow::Result;

use self::judge::{Judge, Threads};
use crate::{
    admission::{Backoff, Bucket},
    kernel::{
        clock::{Now, thread_cpu_time},
        privileges::{self, Urgency},
        table::{PidRing, SharedStatements, SharedTable},
    },
    servers::mysql::{Admin, Layout},
};

/// The time that a thread is given to get on with a request. A statement that is to be killed wastes it.
const HEAD_START: Duration = Duration::from_micros(80);
/// The longest that a round waits for a start to be announced. On a Unix socket none is, so after a
/// kill there the rounds come quickly for a while, as they do while a kill is unanswered.
const CALM_PAUSE: Duration = Duration::from_millis(5);
const ALERT_PAUSE: Duration = Duration::from_micros(400);
const ALERT_FOR: Duration = Duration::from_secs(1);
/// However busy the server is, the thread takes no more than this share of its CPUs, and no more
/// than this much of one: it runs ahead of everything else there.
const MAX_SHARE: f64 = 0.25;
const MAX_CPUS: f64 = 0.8;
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
    /// Threads to follow, beside those that announce a start. None while nothing is judged.
    pids: Option<Vec<u32>>,
    /// Those that the server may use.
    cpus: f64,
    is_stopping: bool,
    /// The server's thread that runs the kills. None without a connection.
    admin_thread: Option<u32>,
    trouble: Option<String>,
}

impl Killer {
    pub fn start(
        layout: Layout,
        option_file: Option<&Path>,
        tasks: SharedTable,
        table: Arc<SharedStatements>,
        starts: Arc<Mutex<PidRing>>,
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

    /// With None, the table is left alone from this call's return on. While statements are judged,
    /// it gives the server's thread that runs the kills.
    pub fn judge(&self, pids: Option<Vec<u32>>, cpus: f64) -> Option<u32> {
        let mut orders = self.orders.lock().unwrap();
        let pids = pids.filter(|_| orders.admin_thread.is_some());
        if orders.pids.is_none() && pids.is_some() {
            self.thread.unpark();
        }
        (orders.pids, orders.cpus) = (pids, cpus);
        orders.admin_thread.filter(|_| orders.pids.is_some())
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
    starts: Arc<Mutex<PidRing>>,
    orders: Arc<Mutex<Orders>>,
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
            (orders.admin_thread, orders.trouble) = (None, Some(format!("{error:#}")));
            drop(orders);
            thread::park_timeout(retry.take());
            if self.orders.lock().unwrap().is_stopping {
                return;
            }
        }
    }

    /// Returns once it is told to stop.
    fn serve(&self, mut admin: Admin) -> Result<()> {
        let judge = Judge::new(&self.layout, &self.tasks, &self.table);
        let (mut threads, mut alert_until) = (Threads::new(), Instant::now());
        let mut budget = Bucket::full(MAX_SHARE, AVERAGED_OVER, Instant::now());
        let mut cpu_time = thread_cpu_time();
        loop {
            while let Some(pid) = admin.take_answer()? {
                self.tasks.held().release(pid);
            }
            let mut orders = self.orders.lock().unwrap();
            if orders.is_stopping {
                return Ok(());
            }
            (orders.admin_thread, orders.trouble) = (Some(admin.thread), None);
            let Some(pids) = orders.pids.as_mut().map(std::mem::take) else {
                drop(orders);
                threads.clear();
                thread::park_timeout(if admin.unanswered() > 0 { CALM_PAUSE } else { IDLE_PAUSE });
                continue;
            };
            for pid in pids.into_iter().chain(self.starts.lock().unwrap().drain()) {
                threads.entry(pid).or_default();
            }
            budget.set_rate((MAX_SHARE * orders.cpus).min(MAX_CPUS));
            let (now, room) = (Now::read(), MAX_UNANSWERED - admin.unanswered());
            let round = judge.round(&mut threads, room, now.stamp);
            drop(orders);
            admin.kill(&round.victims)?;
            if round.has_local_victim {
                alert_until = now.instant + ALERT_FOR;
            }
            // By the clock a round can be long, since its reads wait for the server's memory map.
            let before = std::mem::replace(&mut cpu_time, thread_cpu_time());
            budget.charge(cpu_time - before, Instant::now());
            thread::sleep(AVERAGED_OVER.mul_f64((-budget.level()).max(0.0)));
            let is_alert = now.instant < alert_until || admin.unanswered() > 0;
            let pause = if is_alert { ALERT_PAUSE } else { CALM_PAUSE };
            // A victim that is on the CPU may keep it from the admin's thread until it is interrupted.
            let is_under_way = round.is_unfinished || !round.victims.is_empty();
            if is_under_way || self.starts.lock().unwrap().wait(pause) {
                thread::sleep(HEAD_START);
            }
        }
    }
}
