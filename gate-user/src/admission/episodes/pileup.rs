//! Sessions that wait for locks, and the one that they likely wait for.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

/// A pile-up is at least this many sessions that have each waited for this long. Shorter waits are
/// the usual queue for a busy row.
pub const MIN_WAITERS: usize = 3;
const MIN_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pileup {
    pub waiting: usize,
    /// None if no client's transaction is old enough.
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocker {
    /// As the database numbers it.
    pub pid: u32,
    pub user: String,
    pub database: String,
    pub application: String,
    pub address: Option<IpAddr>,
    pub transaction_seconds: f64,
    /// It waits for its client, and the statement is its last.
    pub idle: bool,
    pub shape: Option<String>,
    pub statement: Option<String>,
}

/// A session that is in a transaction.
#[derive(Clone, Copy, Debug)]
pub struct Transaction {
    pub pid: u32,
    pub database: u32,
    pub age: Duration,
    /// The age of its statement, if that waits for a lock.
    pub waiting: Option<Duration>,
}

/// How many wait, and the PID of the oldest transaction that can be what they wait for. None if
/// there is no pile-up.
pub fn find(transactions: &[Transaction]) -> Option<(usize, Option<u32>)> {
    let waiters = || transactions.iter().filter_map(|it| Some((it.waiting?, it.database)));
    if waiters().filter(|&(waited, _)| waited >= MIN_WAIT).count() < MIN_WAITERS {
        return None;
    }
    let (longest_wait, database) = waiters().max()?;
    let holders = transactions
        .iter()
        .filter(|it| it.waiting.is_none() && it.database == database && it.age >= longest_wait);
    Some((waiters().count(), holders.max_by_key(|it| it.age).map(|it| it.pid)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(pid: u32, database: u32, seconds: u64) -> Transaction {
        Transaction { pid, database, age: Duration::from_secs(seconds), waiting: None }
    }

    fn waiting(seconds: u64) -> Transaction {
        Transaction { waiting: Some(Duration::from_secs(seconds)), ..open(0, 1, 1000) }
    }

    #[test]
    fn the_blocker_is_older_than_the_wait_in_the_same_database_and_does_not_wait_itself() {
        let mut all = vec![waiting(9), waiting(5), waiting(2), open(1, 2, 500), open(2, 1, 8)];
        assert_eq!(find(&all), Some((3, None)));
        all.extend([open(3, 1, 10), open(4, 1, 20)]);
        assert_eq!(find(&all), Some((3, Some(4))));
    }

    #[test]
    fn a_queue_that_moves_is_no_pileup() {
        assert_eq!(find(&[waiting(0), waiting(0), waiting(0), waiting(9), open(1, 1, 10)]), None);
    }
}
