//! The soak's clients: tellers, who keep their connections, and visitors, who make one transfer.

use std::{
    io,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    runtime::Handle,
    sync::{OwnedRwLockWriteGuard, RwLock},
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    ledger::Ledger,
    transfer::{Transfer, Transfers},
};
use crate::{
    Lab,
    client::{Task, block_on},
    wire::{
        Destination, Link, Refusal,
        postgres::{ServerError, Target},
    },
};

const TELLERS: usize = 24;
/// The time between visitors. In a storm they are several times what the database can serve.
const CALM: Duration = Duration::from_millis(100);
const STORMY: Duration = Duration::from_millis(5);
/// For a login. Nobody is shed until some give up.
const PATIENCE: Duration = Duration::from_millis(700);
/// A teller's pause after a statement has been refused.
const BACK_OFF: Duration = Duration::from_millis(20);
/// Bounds the backlog that a storm leaves while the daemon is away.
const MAX_VISITORS: usize = 200;
/// Long enough for a starved machine, and for TCP to back off several times.
const HUNG_AFTER: Duration = Duration::from_secs(120);

/// Counts the starts and the ends of a fault, so it is odd during one.
#[derive(Default)]
pub struct Epoch(AtomicU64);

impl Epoch {
    pub fn during<T>(&self, fault: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, SeqCst);
        let result = fault();
        self.0.fetch_add(1, SeqCst);
        result
    }

    /// Gives a way to ask whether there has been a fault at any time from now on.
    fn watch(&self) -> impl Fn() -> bool {
        let then = self.0.load(SeqCst);
        move || then % 2 == 1 || self.0.load(SeqCst) != then
    }
}

#[derive(Default)]
pub struct Books {
    pub ledger: Ledger,
    pub logins: usize,
    pub refused: usize,
    pub statements_refused: usize,
    pub logins_cut_short: usize,
    pub ended_by_restart: usize,
    pub violations: Vec<String>,
}

pub struct Shared {
    /// The only excuse for a broken connection.
    pub database_restarts: Epoch,
    /// These excuse a failed login too: it may have been the refuser's, which dies with the daemon
    /// and does not wait long for a lost packet.
    pub disruptions: Epoch,
    /// The only excuse for a statement that fails.
    pub refusals: Epoch,
    pub storm: AtomicBool,
    books: Mutex<Books>,
    transfers: Transfers,
    next_id: AtomicU64,
    /// In plaintext and under TLS.
    destinations: [Destination; 2],
    /// Read-locked for each login and each transfer.
    at_work: Arc<RwLock<()>>,
}

pub type Paused = OwnedRwLockWriteGuard<()>;

/// Dropping it abandons the clients.
pub struct Traffic {
    pub shared: Arc<Shared>,
    runtime: Handle,
    _tasks: Vec<Task<()>>,
    last_pause: Option<Paused>,
}

impl Traffic {
    pub fn start(lab: &Lab, seed: u64) -> Result<Self> {
        let shared = Arc::new(Shared {
            database_restarts: Epoch::default(),
            disruptions: Epoch::default(),
            refusals: Epoch::default(),
            storm: AtomicBool::new(false),
            books: Mutex::default(),
            transfers: Transfers::prepare(lab, seed)?,
            next_id: AtomicU64::new(0),
            destinations: [Target { tls: None, ..lab.target() }, lab.target()].map(Into::into),
            at_work: Arc::default(),
        });
        let runtime = lab.clients.handle().clone();
        let tellers =
            (0..TELLERS).map(|number| Task::spawn(&runtime, shared.clone().run_teller(number)));
        let _tasks =
            tellers.chain([Task::spawn(&runtime, shared.clone().send_visitors())]).collect();
        Ok(Self { shared, runtime, _tasks, last_pause: None })
    }

    /// Lets all that is under way finish. Nothing more begins until the result is dropped.
    pub fn pause(&self) -> Result<Paused> {
        block_on(&self.runtime, HUNG_AFTER, self.shared.at_work.clone().write_owned())
            .with_context(|| format!("a login or a transfer did not end within {HUNG_AFTER:?}"))
    }

    /// Makes a pause last for good. The connections stay open.
    pub fn stay_paused(&mut self, pause: Paused) {
        self.last_pause = Some(pause);
    }
}

impl Shared {
    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap()
    }

    async fn run_teller(self: Arc<Self>, number: usize) {
        loop {
            self.run_connection(number, usize::MAX).await;
            sleep(CALM).await;
        }
    }

    async fn send_visitors(self: Arc<Self>) {
        let (mut visitors, mut due) = (JoinSet::new(), Instant::now());
        for number in 0.. {
            due += if self.storm.load(SeqCst) { STORMY } else { CALM };
            sleep_until(due).await;
            while visitors.try_join_next().is_some() {}
            let is_paused = self.at_work.try_read().is_err();
            if visitors.len() < MAX_VISITORS && !is_paused {
                let shared = self.clone();
                visitors.spawn(async move { shared.run_connection(number, 1).await });
            }
        }
    }

    /// One connection, from its login to its last transfer.
    async fn run_connection(&self, number: usize, transfers: usize) {
        let at_work = self.at_work.read().await;
        let (restarted, disrupted) = (self.database_restarts.watch(), self.disruptions.watch());
        let is_plaintext = number.is_multiple_of(2);
        let mut link = match timeout(PATIENCE, Link::open(&self.destinations[number % 2])).await {
            Ok(Ok(link)) => link,
            // The gate cannot tell it from a fallback of the same login's that it refused under TLS.
            Ok(Err(error)) if is_plaintext && error.kind() == io::ErrorKind::UnexpectedEof => {
                return self.books().refused += 1;
            }
            Ok(Err(error)) => return self.books().login_failed(&error, restarted() || disrupted()),
            Err(_) => return self.books().logins_cut_short += 1,
        };
        self.books().logins += 1;
        drop(at_work);
        let work = async {
            for _ in 0..transfers {
                let _at_work = self.at_work.read().await;
                self.transfer(&mut link).await?;
            }
            link.close().await
        };
        if let Err(error) = work.await {
            self.books().connection_broke(&error, restarted());
        }
    }

    async fn transfer(&self, link: &mut Link) -> io::Result<()> {
        let Transfer { id, row, exchanges } = self.transfers.get(self.next_id.fetch_add(1, SeqCst));
        self.books().ledger.sending(id, row);
        let may_be_refused = self.refusals.watch();
        for exchange in exchanges {
            let rows = match link.ask(&exchange.sql).await {
                Err(error) if ServerError::inside(&error).is_some_and(ServerError::is_cancel) => {
                    self.books().statement_refused(id, may_be_refused());
                    link.ask("ROLLBACK").await?;
                    sleep(BACK_OFF).await;
                    return Ok(());
                }
                reply => reply?,
            };
            if rows != exchange.rows {
                self.books().violations.push(format!("transfer {id} got a wrong reply"));
            }
        }
        self.books().ledger.acknowledge(id);
        Ok(())
    }
}

impl Books {
    fn login_failed(&mut self, error: &io::Error, excused: bool) {
        if Refusal::inside(error).is_some() {
            self.refused += 1;
        } else if excused {
            self.logins_cut_short += 1;
        } else {
            self.violations.push(format!("a login failed with no fault about: {error}"));
        }
    }

    fn statement_refused(&mut self, id: u64, excused: bool) {
        self.ledger.refuse(id);
        self.statements_refused += 1;
        if !excused {
            self.violations.push(format!("transfer {id} was refused, with refusals off"));
        }
    }

    fn connection_broke(&mut self, error: &io::Error, restarted: bool) {
        // A restart ends a connection. It does not garble one.
        let is_an_end = match ServerError::inside(error) {
            Some(said) => said.code == "57P01",
            None => error.raw_os_error().is_some() || error.kind() == io::ErrorKind::UnexpectedEof,
        };
        if restarted && is_an_end {
            self.ended_by_restart += 1;
        } else {
            self.violations.push(format!("an established connection broke: {error}"));
        }
    }
}
