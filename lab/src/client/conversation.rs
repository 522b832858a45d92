//! One connection in any protocol, driven question by question.

use anyhow::Result;
use tokio::runtime::Handle;

use super::{Clients, Task, block_on};
use crate::{
    wait::HANG,
    wire::{Destination, Link},
};

pub struct Conversation {
    runtime: Handle,
    link: Link,
}

/// A question that is under way. Dropping it hangs up.
pub struct Pending(#[expect(dead_code, reason = "it is kept for its drop")] Task<()>);

impl Conversation {
    pub fn open(clients: &Clients, destination: Destination) -> Result<Self> {
        Ok(Self { runtime: clients.handle().clone(), link: clients.open(destination)? })
    }

    pub fn ask(&mut self, query: &str) -> Result<Vec<String>> {
        Ok(block_on(&self.runtime, HANG, self.link.ask(query))??)
    }

    /// Asks, and takes no interest in the answer.
    pub fn start(mut self, query: &str) -> Pending {
        let query = query.to_owned();
        Pending(Task::spawn(&self.runtime, async move { _ = self.link.ask(&query).await }))
    }
}
