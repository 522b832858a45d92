//! The soak's transactions, and the reply that each of their requests must get.

use std::{iter, time::Duration};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use fastrand::Rng;
use ring::digest::{SHA256, digest};

use crate::Lab;

const ACCOUNTS: u32 = 2000;
/// More than the largest packet that is parked.
const MAX_PAYLOAD: usize = 100_000;
/// Enough that a few dozen connections congest the CPU, and that the statement yields.
const WORK: Duration = Duration::from_millis(7);

/// Gives each row as [`Transfer::row`] has it.
pub const ENTRIES: &str = "SELECT * FROM ledger";

pub const WRONG_BALANCES: &str = "
    SELECT account FROM (
        SELECT id AS account, balance FROM accounts
        UNION ALL SELECT payer, amount FROM ledger
        UNION ALL SELECT payee, -amount FROM ledger
    ) AS sums GROUP BY account HAVING sum(balance) <> 0";

pub struct Transfer {
    pub id: u64,
    /// What it adds to the ledger.
    pub row: String,
    pub exchanges: Vec<Exchange>,
}

pub struct Exchange {
    pub sql: String,
    pub rows: Vec<String>,
}

impl Exchange {
    fn new(sql: impl Into<String>, row: Option<String>) -> Self {
        Self { sql: sql.into(), rows: Vec::from_iter(row) }
    }

    /// Both in one request.
    fn and(mut self, next: Self) -> Self {
        self.sql = format!("{}; {}", self.sql, next.sql);
        self.rows.extend(next.rows);
        self
    }
}

pub struct Transfers {
    seed: u64,
    /// Payloads are cut from this.
    text: String,
    work: String,
    result_of_work: String,
}

impl Transfers {
    /// Creates the tables. The ledger has no key, which would hide a request that ran twice.
    pub fn prepare(lab: &Lab, seed: u64) -> Result<Self> {
        let (mut session, mut rng, work) =
            (lab.connect()?, Rng::with_seed(seed), lab.cpu_query(WORK));
        session.query(&format!(
            "CREATE TABLE accounts (id int PRIMARY KEY, balance bigint) WITH (fillfactor = 50);
             INSERT INTO accounts SELECT generate_series(1, {ACCOUNTS}), 0;
             CREATE TABLE ledger (id bigint, payer int, payee int, amount int, checksum text)"
        ))?;
        let text = iter::repeat_with(|| rng.alphanumeric()).take(2 * MAX_PAYLOAD).collect();
        Ok(Self { seed, text, result_of_work: session.value(&work)?, work })
    }

    pub fn get(&self, id: u64) -> Transfer {
        let mut rng = Rng::with_seed(self.seed ^ id.rotate_left(32));
        // Rows are locked in rising order, so there is no deadlock.
        let payer = rng.u32(1..ACCOUNTS);
        let (payee, amount) = (rng.u32(payer + 1..=ACCOUNTS), rng.u32(1..100));
        let longest = match rng.u8(..100) {
            0..50 => 200,
            50..75 => 3000,
            75..97 => 20_000,
            _ => MAX_PAYLOAD,
        };
        let payload = &self.text[rng.usize(..MAX_PAYLOAD)..][..rng.usize(..longest)];
        let checksum = BASE64_STANDARD.encode(digest(&SHA256, payload.as_bytes()));

        // The database takes the checksum of what has reached it, and sends that back.
        let record = format!(
            "WITH sent (payload) AS (VALUES ('{payload}')), entry AS (
                 INSERT INTO ledger SELECT {id}, {payer}, {payee}, {amount},
                     encode(sha256(payload::bytea), 'base64') FROM sent)
             SELECT {id}, payload FROM sent"
        );
        let update = |account: u32, sign| {
            let change = format!("balance = balance {sign} {amount}");
            let sql = format!("UPDATE accounts SET {change} WHERE id = {account} RETURNING id");
            Exchange::new(sql, Some(account.to_string()))
        };
        // The first request is the one that gets parked, so it is the one that carries the payload.
        let first = Exchange::new(record, Some(format!("{id}|{payload}")));
        let work = Exchange::new(&self.work, Some(self.result_of_work.clone()));
        let updates = update(payer, '-').and(update(payee, '+'));
        let exchanges = if rng.bool() {
            vec![first.and(work).and(updates)]
        } else {
            vec![
                Exchange::new("BEGIN", None).and(first),
                work,
                updates,
                Exchange::new("COMMIT", None),
            ]
        };
        Transfer { id, row: format!("{id}|{payer}|{payee}|{amount}|{checksum}"), exchanges }
    }
}
