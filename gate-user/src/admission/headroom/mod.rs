//! Keeps the server's last few connections from the client that holds the most.
//!
//! The gate ends no connection, so it must refuse while some are still free. But it keeps them only
//! for clients that are seen to come back for them. So one client alone may use every connection,
//! and so may pools that fit, and the new hosts of a rolling deploy.

mod client;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Instant};

use self::client::Client;
use super::Priority;

/// No more than a twentieth of the connections, or three, are kept for visits that may have ended,
/// or from a client that will give them back.
const FEW_IN: u32 = 20;
const MIN_FEW: u32 = 3;
/// Bounds the work of one verdict.
const MAX_CLAIMANTS: usize = 64;
/// Bound the addresses that are remembered for a visit that has ended, and for a mere SYN.
const MAX_PASSERS_BY: usize = 4096;
const MAX_STRANGERS: usize = 256;
/// Once its count has been wrong, the gate refuses nobody until so many surveys have agreed with it.
const SURVEYS_OF_DOUBT: u32 = 5;

/// What the server itself has, about once a second.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The connections that ordinary clients may have. None if that is not known.
    pub limit: Option<u32>,
    /// Its clients' sessions, on any socket, and those of them that the limit does not count.
    pub sessions: u32,
    pub exempt: u32,
    /// Each TCP connection's cookie and client, if they were wanted or the server is a new one.
    pub connections: Option<Vec<(u64, IpAddr)>>,
}

/// How the server's connections are used.
#[derive(Clone, Debug, Default)]
pub struct Occupancy {
    pub limit: u32,
    pub in_use: u32,
    /// New connections that have reached the server when it had none left.
    pub found_none: u64,
    /// Each address and its connections, the most first.
    pub holders: Arc<[(IpAddr, u32)]>,
}

#[derive(Debug, Default)]
pub struct Headroom {
    limit: Option<u32>,
    /// By cookie: the client, and when it opened, if that was seen.
    open: HashMap<u64, (IpAddr, Option<Instant>)>,
    clients: HashMap<IpAddr, Client>,
    /// Those that may come back for a connection that they have closed.
    claimants: Vec<IpAddr>,
    /// The sessions beyond `open` at the last surveys. The median counts, since clients come and
    /// go during a survey.
    unseen: [i32; 3],
    exempt: u32,
    doubt: u32,
    wants_connections: bool,
    /// As of the last tick: the clients that hold or visit, and whether any is being refused.
    sharers: u32,
    is_refusing: bool,
    dialling: u32,
    found_none: u64,
    holders: Arc<[(IpAddr, u32)]>,
}

impl Headroom {
    /// A SYN has been let in.
    pub fn dialled(&mut self, address: IpAddr, now: Instant) {
        self.dialling += 1;
        if self.clients.len() < self.open.len() + MAX_STRANGERS {
            self.client(address, now).dial();
        } else if let Some(client) = self.clients.get_mut(&address) {
            client.dial();
        }
    }

    pub fn opened(&mut self, cookie: u64, address: IpAddr, priority: Priority, at: Instant) {
        let found_none = self.limit.is_some() && self.free() <= 0;
        if self.open.insert(cookie, (address, Some(at))).is_none() {
            self.found_none += u64::from(found_none);
            self.dialling = self.dialling.saturating_sub(1);
            let client = self.client(address, at);
            client.priority = priority;
            client.opened(at);
            if client.is_visitor(at) {
                self.note_claimant(address);
            }
        }
    }

    pub fn closed(&mut self, cookie: u64, at: Instant) {
        if let Some((address, opened)) = self.open.remove(&cookie) {
            self.client(address, at).closed(opened, at);
            self.note_claimant(address);
        }
    }

    /// Some connections have come or gone unseen.
    pub fn lose_count(&mut self) {
        (self.doubt, self.wants_connections) = (SURVEYS_OF_DOUBT, true);
    }

    /// Whether the next survey is to list the connections.
    pub fn wants_connections(&self) -> bool {
        self.wants_connections || self.limit.is_none()
    }

    pub fn survey(&mut self, survey: Survey, now: Instant) {
        let is_fresh = survey.connections.is_some();
        survey.connections.inspect(|connections| self.recount(connections, now));
        let unseen = survey.sessions as i32 - self.open.len() as i32;
        let [last, before, _] = if is_fresh { [unseen; 3] } else { self.unseen };
        (self.limit, self.exempt) = (survey.limit, survey.exempt);
        self.unseen = [unseen, last, before];
        if self.unseen() < -self.few() {
            self.lose_count();
        } else if !self.wants_connections {
            self.doubt = self.doubt.saturating_sub(1);
        }
        let holders = self.clients.iter().map(|(&address, client)| (address, client.open));
        let mut holders = Vec::from_iter(holders.filter(|&(_, open)| open > 0));
        holders.sort_unstable_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(&b.0)));
        self.holders = holders.into();
    }

    fn recount(&mut self, connections: &[(u64, IpAddr)], now: Instant) {
        let before = std::mem::take(&mut self.open);
        self.clients.values_mut().for_each(|client| client.open = 0);
        for &(cookie, address) in connections {
            self.open.insert(cookie, before.get(&cookie).copied().unwrap_or((address, None)));
            self.client(address, now).open += 1;
        }
        self.wants_connections = false;
    }

    pub fn tick(&mut self, now: Instant) {
        let is_crowded = self.clients.len() >= self.open.len() + MAX_PASSERS_BY;
        let matters = |client: &Client| client.open > 0 || client.is_visitor(now);
        self.clients.retain(|_, client| client.tick(now) && (!is_crowded || matters(client)));
        self.claimants.retain(|address| {
            self.clients.get(address).is_some_and(|it| it.is_visitor(now) || it.given_up() > 0)
        });
        self.sharers = self.clients.values().filter(|client| matters(client)).count() as u32;
        self.is_refusing = self.clients.values().any(|client| client.was_refused(now));
        self.dialling = self.clients.values().map(Client::dialling).sum();
    }

    /// How many more connections there may be before SYNs need a verdict. None if the limit is not
    /// known, so that nothing need be counted.
    pub fn room(&self, now: Instant) -> Option<i32> {
        self.limit?;
        Some(if self.doubt > 0 || !self.claimants().any(|(_, client)| client.is_visitor(now)) {
            i32::MAX
        } else if self.is_refusing {
            i32::MIN
        } else {
            let expected: u32 = self.claimants().map(|(_, client)| client.expected(now)).sum();
            self.free() - (self.dialling + expected) as i32 - self.few()
        })
    }

    /// Whether a new connection must be refused. If so, it is taken to have been.
    pub fn refuses(&mut self, address: IpAddr, priority: Priority, now: Instant) -> bool {
        let (Some(limit), 0) = (self.limit, self.doubt) else { return false };
        let stranger = Client::new(now);
        let asker = self.clients.get(&address).unwrap_or(&stranger);
        let held = asker.open + asker.dialling();
        let has_its_share = held >= limit / self.sharers.max(2);
        // One that gives nothing back would otherwise gain a connection at each lull of the others.
        let is_hoarding = asker.was_refused(now) && !asker.is_visitor(now);
        let claim = |other: &Client| {
            let given_up = if is_hoarding { other.given_up() } else { 0 };
            let wanted = other.expected(now).max(given_up);
            // A visitor needs no free connection during its visit, but will need the one that it has.
            let wanted = Some(wanted).filter(|&wanted| wanted > 0 || other.is_visitor(now))?;
            let has_more = other.priority == priority && has_its_share && held > other.open;
            let fair = has_more.then(|| wanted.min(held - other.open));
            if other.priority < priority { Some(wanted) } else { fair }
        };
        let others = self.claimants().filter(|&(other, _)| other != address);
        let claims = others.filter_map(|(_, other)| {
            let is_firm = is_hoarding || other.is_due(now) && !asker.is_visitor(now);
            claim(other).map(|claim| (claim as i32, if is_firm { claim as i32 } else { 0 }))
        });
        let claims = claims.reduce(|sums, it| (sums.0 + it.0, sums.1 + it.1));
        let kept = claims.map(|(all, firm)| all.min(self.few()).max(firm));
        // Other clients' handshakes are left out, or forged SYNs could have this one refused.
        let refuses = kept.is_some_and(|kept| self.free() - asker.dialling() as i32 <= kept);
        if let Some(asker) = self.clients.get_mut(&address).filter(|_| refuses) {
            asker.refused(now);
            self.is_refusing = true;
        }
        refuses
    }

    pub fn occupancy(&self) -> Option<Occupancy> {
        let (limit, in_use, found_none) = (self.limit?, self.in_use() as u32, self.found_none);
        Some(Occupancy { limit, in_use, found_none, holders: self.holders.clone() })
    }

    fn client(&mut self, address: IpAddr, now: Instant) -> &mut Client {
        self.clients.entry(address).or_insert_with(|| Client::new(now))
    }

    fn note_claimant(&mut self, address: IpAddr) {
        if self.claimants.len() < MAX_CLAIMANTS && !self.claimants.contains(&address) {
            self.claimants.push(address);
        }
    }

    fn claimants(&self) -> impl Iterator<Item = (IpAddr, &Client)> {
        self.claimants.iter().filter_map(|address| Some((*address, self.clients.get(address)?)))
    }

    fn unseen(&self) -> i32 {
        let [a, b, c] = self.unseen;
        c.clamp(a.min(b), a.max(b))
    }

    fn in_use(&self) -> i32 {
        (self.open.len() as i32 + self.unseen() - self.exempt as i32).max(0)
    }

    fn free(&self) -> i32 {
        self.limit.unwrap_or(0) as i32 - self.in_use()
    }

    fn few(&self) -> i32 {
        (self.limit.unwrap_or(0) / FEW_IN).max(MIN_FEW) as i32
    }
}
