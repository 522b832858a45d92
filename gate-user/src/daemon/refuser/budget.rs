//! Who gets a TLS handshake. The refuser shares its CPUs with a database that has none to spare.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

/// The share of each of the database's CPUs that handshakes may take, up to half of one CPU.
const SHARE: f64 = 0.04;
const MOST: f64 = 0.5;
/// Unspent time is kept for this long.
const SAVED: f64 = 2.0;
/// An address with no more handshakes than this in a second may also spend the half of the savings
/// that a storm may not. That keeps `pg_isready` truthful.
const FEW: u32 = 5;
const MOST_ADDRESSES: usize = 4096;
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

pub struct Budget {
    /// CPU seconds per second, and in hand.
    rate: f64,
    balance: f64,
    filled: Instant,
    recent: HashMap<IpAddr, u32>,
    recent_since: Instant,
    rejections: HashMap<IpAddr, (u32, Instant)>,
}

impl Budget {
    pub fn new(cpus: f64, now: Instant) -> Self {
        let rate = (SHARE * cpus).min(MOST);
        Self {
            rate,
            balance: rate * SAVED,
            filled: now,
            recent: HashMap::new(),
            recent_since: now,
            rejections: HashMap::new(),
        }
    }

    pub fn allows(&mut self, client: IpAddr, now: Instant) -> bool {
        self.balance =
            (self.balance + self.rate * (now - self.filled).as_secs_f64()).min(self.rate * SAVED);
        self.filled = now;
        if now - self.recent_since >= Duration::from_secs(1) {
            // A storm stays heavy from one second to the next.
            self.recent.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
            self.recent_since = now;
        }
        let light = self.recent.len() < MOST_ADDRESSES
            && self.recent.get(&client).is_none_or(|&count| count <= 2 * FEW);
        !self.shuns(client, now) && self.balance > if light { 0.0 } else { self.rate * SAVED / 2.0 }
    }

    pub fn begin(&mut self, client: IpAddr) {
        if self.recent.len() < MOST_ADDRESSES {
            *self.recent.entry(client).or_default() += 1;
        }
    }

    pub fn spend(&mut self, cpu: Duration) {
        self.balance -= cpu.as_secs_f64();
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
        if self.rejections.len() >= MOST_ADDRESSES {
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

    #[test]
    fn a_storm_gets_its_share_of_the_cpu_and_a_monitor_still_gets_through() {
        let (start, cost) = (Instant::now(), Duration::from_millis(1));
        let mut budget = Budget::new(1.0, start);
        let mut handshake = |client, millis| {
            let allowed = budget.allows(client, start + Duration::from_millis(millis));
            if allowed {
                budget.begin(client);
                budget.spend(cost);
            }
            allowed
        };
        let mut spent = Duration::ZERO;
        for millis in 0..20_000 {
            spent += cost * handshake(STORM, millis).into();
            assert!(millis % 250 != 0 || handshake(MONITOR, millis));
        }
        assert!((700..=800).contains(&spent.as_millis()), "{spent:?}");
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
            assert!(budget.allows(STORM, now));
        }
        budget.received(STORM, Reception::Left, now);
        budget.received(MONITOR, Reception::Rejected, now);
        assert!(!budget.allows(STORM, now) && !budget.allows(MONITOR, now));
        assert!(budget.allows(MONITOR, now + SHUNNED_FOR));
    }
}
