//! One connection in any protocol, driven question by question.

use anyhow::Result;
use tokio::runtime::Handle;

use super::{Clients, block_on};
use crate::{
    wait::HANG,
    wire::{Destination, Link},
};

pub struct Conversation {
    runtime: Handle,
    link: Link,
}

impl Conversation {
    pub fn open(clients: &Clients, destination: Destination) -> Result<Self> {
        Ok(Self { runtime: clients.handle().clone(), link: clients.open(destination)? })
    }

    pub fn ask(&mut self, query: &str) -> Result<Vec<String>> {
        Ok(block_on(&self.runtime, HANG, self.link.ask(query))??)
    }
}
