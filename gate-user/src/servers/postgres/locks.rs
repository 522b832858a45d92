//! Finds who waits for a lock, and who likely holds it, from what `pg_stat_activity` is made of.

use std::time::{Duration, SystemTime};

use gate_common::{
    shape::{MAX_LENGTH, Statement},
    statements::NAME_LENGTH,
};

use super::Title;
use crate::{
    admission::episodes::{
        pileup::{self, Blocker, Pileup, Transaction},
        shorten,
    },
    kernel::{memory, symbols::Symbols, task},
};

/// The first points to a backend's `PgBackendStatus`. PostgreSQL exports it from version 14 on.
pub const VARIABLES: [&str; 3] = ["MyBEEntry", "MyStartTimestamp", "application_name"];

/// Places in that structure, in bytes. They are the same from version 13 to 18, and the backend's
/// start and its application are compared with its own variables in case they move.
const CHANGE_COUNT: u64 = 0;
const BACKEND_START: u64 = 16;
const TRANSACTION_START: u64 = 24;
const STATEMENT_START: u64 = 32;
const DATABASE: u64 = 48;
const APPLICATION: u64 = 240;
const STATEMENT: u64 = 248;

/// The server's timestamps are microseconds from the year 2000.
const EPOCH: Duration = Duration::from_secs(946_684_800);
/// Of a statement, in characters.
const MAX_TEXT: usize = 240;

/// The addresses of [`VARIABLES`].
pub struct Locks {
    status: u64,
    backend_start: u64,
    application: u64,
}

impl Locks {
    pub fn new(symbols: &Symbols) -> Option<Self> {
        let [status, backend_start, application] =
            VARIABLES.map(|name| symbols.get(name).ok().map(|symbol| symbol.address));
        Some(Self { status: status?, backend_start: backend_start?, application: application? })
    }

    pub fn pileup(&self, backends: impl Iterator<Item = u32>) -> Option<Pileup> {
        let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.checked_sub(EPOCH)?;
        let transactions = Vec::from_iter(backends.filter_map(|pid| self.transaction(pid, now)));
        let (waiting, blocker) = pileup::find(&transactions)?;
        let blocker = transactions.iter().find(|it| Some(it.pid) == blocker);
        Some(Pileup { waiting, blocker: blocker.and_then(|it| self.describe(it)) })
    }

    fn fields<const N: usize>(&self, pid: u32, places: [u64; N]) -> Option<[u64; N]> {
        let [status] = memory::words(pid, [self.status])?;
        memory::words(pid, places.map(|place| status.wrapping_add(place)))
    }

    fn transaction(&self, pid: u32, now: Duration) -> Option<Transaction> {
        let [born, began, asked, database] =
            self.fields(pid, [BACKEND_START, TRANSACTION_START, STATEMENT_START, DATABASE])?;
        if began == 0 || memory::words(pid, [self.backend_start]) != Some([born]) {
            return None;
        }
        let title = task::title(pid)?;
        let Title::Backend(session) = Title::parse(&title)? else { return None };
        let age = |timestamp| now.saturating_sub(Duration::from_micros(timestamp));
        let waiting = session.activity.ends_with("waiting").then(|| age(asked));
        Some(Transaction { pid, database: database as u32, age: age(began), waiting })
    }

    fn describe(&self, transaction: &Transaction) -> Option<Blocker> {
        let (pid, title) = (transaction.pid, task::title(transaction.pid)?);
        let Title::Backend(session) = Title::parse(&title)? else { return None };
        let [name] = memory::words(pid, [self.application])?;
        let application = memory::string(pid, name, NAME_LENGTH - 1)?;
        let statement = self.statement(pid, &application).map(|sql| Statement::read(&sql));
        Some(Blocker {
            pid: task::own_pid(pid)?,
            user: session.user.into(),
            database: session.database.into(),
            application: String::from_utf8_lossy(&application).into(),
            address: session.address,
            transaction_seconds: transaction.age.as_secs_f64(),
            idle: session.activity.starts_with("idle"),
            shape: statement.as_ref().map(|it| it.id.to_string()),
            statement: statement.map(|it| shorten(&it.text, MAX_TEXT)),
        })
    }

    /// None if it changed meanwhile. Half of one and half of another could put a value where a name
    /// belongs. The count is odd during a change.
    fn statement(&self, pid: u32, application: &[u8]) -> Option<Vec<u8>> {
        let [changes, name, text] = self.fields(pid, [CHANGE_COUNT, APPLICATION, STATEMENT])?;
        let is_in_place = memory::string(pid, name, NAME_LENGTH - 1)? == application;
        let sql =
            memory::string(pid, text, MAX_LENGTH).filter(|it| is_in_place && !it.is_empty())?;
        (changes % 2 == 0 && self.fields(pid, [CHANGE_COUNT]) == Some([changes])).then_some(sql)
    }
}
