//! The clients that have been seen replicating. Refusing a replica that reconnects would turn an
//! overload into a loss of redundancy.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use gate_common::origin::ClientId;

const REMEMBERED_FOR: Duration = Duration::from_secs(600);
const MAX_REPLICAS: usize = 1024;

#[derive(Default)]
pub struct Replicas(Mutex<HashMap<ClientId, Instant>>);

impl Replicas {
    /// The client is streaming. This never blocks.
    pub fn seen(&self, client: ClientId, now: Instant) {
        let Ok(mut known) = self.0.try_lock() else { return };
        if known.len() >= MAX_REPLICAS {
            known.retain(|_, &mut seen| now - seen < REMEMBERED_FOR);
        }
        if known.len() < MAX_REPLICAS || known.contains_key(&client) {
            known.insert(client, now);
        }
    }

    /// Whether a SYN that arrives now may be a replica's, and must not be shed. Ask once for each
    /// SYN. This never blocks.
    pub fn expects(&self, client: ClientId, now: Instant) -> bool {
        let Ok(known) = self.0.try_lock() else { return false };
        known.get(&client).is_some_and(|&seen| now - seen < REMEMBERED_FOR)
    }
}
