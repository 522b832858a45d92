//! Lets replicas reconnect during a storm from their own address. Refusing them would turn an
//! overload into a loss of redundancy.
//!
//! A SYN does not tell a replica from the storm, but a replica retries by the clock. So all from its
//! address are let in for a moment, when its next attempt is due.

mod schedule;

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use gate_common::origin::ClientId;

pub(super) use self::schedule::Attempt;
use self::schedule::Schedule;

const MAX_REPLICAS: usize = 1024;

/// What the grant thread calls never blocks.
#[derive(Default)]
pub struct Replicas(Mutex<Schedules>);

type Schedules = HashMap<ClientId, Schedule>;

impl Replicas {
    /// The client is streaming.
    pub fn seen(&self, client: ClientId, now: Instant) {
        if let Ok(mut all) = self.0.try_lock() {
            find_or_add(&mut all, client, now).streams(now);
        }
    }

    /// One of the client's streams has ended.
    pub fn lost(&self, client: ClientId, now: Instant) {
        if let Ok(mut all) = self.0.try_lock() {
            find_or_add(&mut all, client, now).loses_stream(now);
        }
    }

    /// Whether a SYN that arrives now is let in, as it may be a replica's. Ask once for each.
    pub fn expects(&self, client: ClientId, now: Instant) -> bool {
        self.0.try_lock().is_ok_and(|mut all| all.get_mut(&client).is_some_and(|it| it.admits(now)))
    }

    pub fn all(&self) -> Vec<ClientId> {
        self.0.lock().unwrap().keys().copied().collect()
    }

    /// A client that was refused had said that it is a replica. Its kind retries after `interval`.
    pub(super) fn refused(&self, client: ClientId, attempt: Attempt, interval: Duration) {
        find_or_add(&mut self.0.lock().unwrap(), client, attempt.told).refused(attempt, interval);
    }

    /// When to refuse a client that cannot be asked what it is. None for at once.
    pub(super) fn hold_until(&self, client: ClientId, now: Instant) -> Option<Instant> {
        self.0.lock().unwrap().get_mut(&client)?.hold_until(now)
    }
}

fn find_or_add(all: &mut Schedules, client: ClientId, now: Instant) -> &mut Schedule {
    if all.len() >= MAX_REPLICAS
        && !all.contains_key(&client)
        && let Some((&stalest, _)) = all.iter().min_by_key(|(_, schedule)| schedule.last_heard())
    {
        all.remove(&stalest);
    }
    all.entry(client).or_insert_with(|| Schedule::new(now))
}
