//! Who gets a TLS handshake, and when. The refuser shares its CPUs with a database that has none to
//! spare.
//!
//! Until its handshake is done, a cancel request looks like any client of the storm, and so does a
//! writer that has another host to try. A reset would fail both, so clients beyond a small budget
//! wait for a larger one. The wait slows those that retry at once, who would use up any budget.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use crate::admission::Bucket;

const PROMPT: Terms = Terms { share: 0.04, max_cpus: 0.5, keeps: Duration::from_secs(2) };
/// Little is saved, since the refuser spends it ahead of the database.
const DELAYED: Terms = Terms { share: 0.16, max_cpus: 0.3, keeps: Duration::from_millis(500) };
/// Those that wait are served together, this often. A handshake costs less with the caches warm.
const ROUND: Duration = Duration::from_millis(50);
/// Less than the shortest `connect_timeout` of libpq.
const MAX_WAIT: Duration = Duration::from_millis(1500);
/// Held back while a handshake lasts, so that a burst is not promised the same CPU time many times.
const DEPOSIT: Duration = Duration::from_micros(500);
/// An address with no more handshakes than this in a second may also spend the half of the prompt
/// savings that a storm may not. That keeps `pg_isready` truthful.
const FEW: u32 = 5;
const MAX_ADDRESSES: usize = 4096;
/// An address that has rejected the certificate gets resets for this long.
const SHUNNED_FOR: Duration = Duration::from_secs(600);
/// Some clients reject a certificate by just leaving, but so does one that has timed out.
const SILENT_REJECTIONS: u32 = 3;

/// How a client took the certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reception {
    Accepted,
    Left,
    Rejected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Now(Account),
    /// Ask again then.
    After(Duration),
    Never,
}

/// What a handshake is charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Account {
    Prompt,
    Delayed,
}

struct Terms {
    /// Of each of the database's CPUs.
    share: f64,
    /// Together, the accounts must leave the refuser's one thread time for its other work.
    max_cpus: f64,
    /// How long unspent time is kept.
    keeps: Duration,
}

pub struct Budget {
    accounts: [Bucket; 2],
    started: Instant,
    recent: HashMap<IpAddr, u32>,
    recent_since: Instant,
    rejections: HashMap<IpAddr, (u32, Instant)>,
}

impl Budget {
    pub fn new(cpus: f64, now: Instant) -> Self {
        Self {
            accounts: [PROMPT, DELAYED]
                .map(|it| Bucket::full((it.share * cpus).min(it.max_cpus), it.keeps, now)),
            started: now,
            recent: HashMap::new(),
            recent_since: now,
            rejections: HashMap::new(),
        }
    }

    /// The client has waited `since` then. After [`Answer::Now`], call [`Self::end`].
    pub fn ask(&mut self, client: IpAddr, since: Instant, now: Instant) -> Answer {
        self.advance(now);
        if self.shuns(client, now) || now - since > MAX_WAIT {
            return Answer::Never;
        }
        let is_light = self.recent.len() < MAX_ADDRESSES
            && self.recent.get(&client).is_none_or(|&count| count <= 2 * FEW);
        let into_round =
            Duration::from_nanos_u128((now - self.started).as_nanos() % ROUND.as_nanos());
        let [prompt, delayed] = &self.accounts;
        let account = if prompt.level() > if is_light { 0.0 } else { 0.5 } {
            Account::Prompt
        } else if now - since > into_round && delayed.level() > 0.0 {
            Account::Delayed
        } else {
            return Answer::After(ROUND - into_round);
        };
        if self.recent.len() < MAX_ADDRESSES {
            *self.recent.entry(client).or_default() += 1;
        }
        self.spend(account, DEPOSIT);
        Answer::Now(account)
    }

    fn advance(&mut self, now: Instant) {
        self.accounts.iter_mut().for_each(|account| account.charge(Duration::ZERO, now));
        if now - self.recent_since >= Duration::from_secs(1) {
            // A storm stays heavy from one second to the next.
            self.recent.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
            self.recent_since = now;
        }
    }

    pub fn spend(&mut self, account: Account, cpu: Duration) {
        self.accounts[account as usize].spend(cpu);
    }

    pub fn end(&mut self, account: Account) {
        self.accounts[account as usize].refund(DEPOSIT);
    }

    pub fn shuns(&self, client: IpAddr, now: Instant) -> bool {
        self.rejections
            .get(&client)
            .is_some_and(|&(count, at)| count >= SILENT_REJECTIONS && now - at < SHUNNED_FOR)
    }

    /// Forgets who has rejected the certificate, because there is another now.
    pub fn forgive(&mut self) {
        self.rejections.clear();
    }

    pub fn received(&mut self, client: IpAddr, reception: Reception, now: Instant) {
        if self.shuns(client, now) {
            return;
        }
        let before =
            self.rejections.remove(&client).map_or(0, |(count, _)| count % SILENT_REJECTIONS);
        let count = match reception {
            Reception::Accepted => return,
            Reception::Left => before + 1,
            Reception::Rejected => SILENT_REJECTIONS,
        };
        if self.rejections.len() >= MAX_ADDRESSES {
            self.rejections.clear();
        }
        self.rejections.insert(client, (count, now));
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const STORM: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
    const MONITOR: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));

    const COST: Duration = Duration::from_micros(250);
    const SPAN: Duration = Duration::from_secs(20);

    /// The share of one CPU that a storm's handshakes take, and how many of its clients get none.
    /// All the while, a monitor must not have to wait.
    fn storm(per_milli: usize, retrying: usize) -> (f64, usize) {
        let start = Instant::now();
        let mut budget = Budget::new(1.0, start);
        let (mut spent, mut reset) = (Duration::ZERO, 0);
        // When each client came, and when it asks next.
        let mut clients = vec![(start, start); retrying];
        for millis in 0..SPAN.as_millis() as u64 {
            let now = start + Duration::from_millis(millis);
            let mut ask = |client, since| {
                let answer = budget.ask(client, since, now);
                if let Answer::Now(account) = answer {
                    budget.spend(account, COST);
                    budget.end(account);
                }
                answer
            };
            assert!(millis % 250 != 0 || ask(MONITOR, now) == Answer::Now(Account::Prompt));
            clients.resize(retrying.max(clients.len() + per_milli), (now, now));
            clients.retain_mut(|(since, due)| {
                if *due <= now {
                    match ask(STORM, *since) {
                        Answer::After(pause) => *due = now + pause,
                        Answer::Now(_) => spent += COST,
                        Answer::Never => reset += 1,
                    }
                }
                *due > now
            });
        }
        (spent.div_duration_f64(SPAN), reset)
    }

    #[test]
    fn clients_that_retry_at_once_are_slowed_and_never_reset() {
        let (share, reset) = storm(0, 16);
        assert!(share < 0.12 && reset == 0, "{share}, {reset}");
        let (share, reset) = storm(0, 200);
        assert!(share < 0.21 && reset == 0, "{share}, {reset}");
    }

    #[test]
    fn no_storm_takes_more_than_a_fifth_of_the_cpu() {
        let (share, reset) = storm(2, 0);
        assert!((0.19..0.21).contains(&share) && reset > 0, "{share}, {reset}");
    }

    #[test]
    fn an_address_is_shunned_for_a_while_after_an_alert_or_three_silent_rejections() {
        let now = Instant::now();
        let mut budget = Budget::new(1.0, now);
        for reception in [
            Reception::Left,
            Reception::Left,
            Reception::Accepted,
            Reception::Left,
            Reception::Left,
        ] {
            budget.received(STORM, reception, now);
            assert!(!budget.shuns(STORM, now));
        }
        budget.received(STORM, Reception::Left, now);
        budget.received(MONITOR, Reception::Rejected, now);
        assert_eq!([STORM, MONITOR].map(|it| budget.ask(it, now, now)), [Answer::Never; 2]);
        assert!(!budget.shuns(MONITOR, now + SHUNNED_FOR));
    }
}
