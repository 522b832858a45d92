//! The clients that have been seen replicating. Refusing a replica that reconnects would turn an
//! overload into a loss of redundancy.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use gate_common::origin::ClientId;

const REMEMBERED_FOR: Duration = Duration::from_secs(600);
const MOST: usize = 1024;

#[derive(Default)]
pub struct Replicas(HashMap<ClientId, Instant>);

impl Replicas {
    pub fn seen(&mut self, client: ClientId, now: Instant) {
        if self.0.len() >= MOST {
            self.0.retain(|_, &mut seen| now - seen < REMEMBERED_FOR);
        }
        if self.0.len() < MOST || self.0.contains_key(&client) {
            self.0.insert(client, now);
        }
    }

    pub fn contains(&self, client: ClientId, now: Instant) -> bool {
        self.0.get(&client).is_some_and(|&seen| now - seen < REMEMBERED_FOR)
    }
}
