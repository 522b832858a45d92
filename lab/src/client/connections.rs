//! Where an application's requests get their connections.

use std::{
    io,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, SemaphorePermit},
};

use super::{Clients, block_on};
use crate::{
    wait::HANG,
    wire::{Destination, Link},
};

/// Clones share one pool, so several loads can queue for it.
#[derive(Clone)]
pub struct Connections(Arc<Shared>);

struct Shared {
    runtime: Handle,
    destination: Destination,
    /// First come, first served.
    turns: Semaphore,
    /// `None` where no connection is used twice. As in most pools, the last one in is the first out.
    idle: Option<Mutex<Vec<Link>>>,
    /// What each new connection runs first.
    setup: Option<String>,
}

impl Connections {
    /// Opens them all now. One that is lost is replaced by the next request that needs it.
    pub fn pool(
        clients: &Clients,
        destination: impl Into<Destination>,
        size: usize,
    ) -> Result<Self> {
        let destination = destination.into();
        let links = (0..size).map(|_| clients.open(destination.clone())).collect::<Result<_>>()?;
        Ok(Self::new(clients, destination, size, Some(Mutex::new(links)), None))
    }

    /// Opens them now until one is turned away, and leaves the rest to the requests.
    pub fn pool_of_up_to(clients: &Clients, destination: Destination, size: usize) -> Self {
        let links = (0..size).map_while(|_| clients.open(destination.clone()).ok()).collect();
        Self::new(clients, destination, size, Some(Mutex::new(links)), None)
    }

    /// A pool that has lost all its connections. Each new one first runs `setup`, as drivers do.
    pub fn emptied(clients: &Clients, destination: Destination, size: usize, setup: &str) -> Self {
        Self::new(clients, destination, size, Some(Mutex::default()), Some(setup.into()))
    }

    /// Each request connects, and leaves when it is done.
    pub fn unpooled(clients: &Clients, destination: impl Into<Destination>) -> Self {
        Self::new(clients, destination.into(), Semaphore::MAX_PERMITS, None, None)
    }

    fn new(
        clients: &Clients,
        destination: Destination,
        size: usize,
        idle: Option<Mutex<Vec<Link>>>,
        setup: Option<String>,
    ) -> Self {
        let (runtime, turns) = (clients.handle().clone(), Semaphore::new(size));
        Self(Arc::new(Shared { runtime, destination, turns, idle, setup }))
    }

    /// Runs `sql` once on each idle connection.
    pub fn warm_up(self, sql: &str) -> Result<Self> {
        if let Some(idle) = &self.0.idle {
            for link in idle.lock().unwrap().iter_mut() {
                block_on(self.runtime(), HANG, link.ask(sql))??;
            }
        }
        Ok(self)
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    /// The right to one connection, for as long as it is held.
    pub(super) async fn turn(&self) -> SemaphorePermit<'_> {
        self.0.turns.acquire().await.expect("the semaphore is never closed")
    }

    pub(super) async fn take(&self) -> io::Result<Link> {
        if let Some(link) = self.0.idle.as_ref().and_then(|idle| idle.lock().unwrap().pop()) {
            return Ok(link);
        }
        let mut link = Link::open(&self.0.destination).await?;
        if let Some(setup) = &self.0.setup {
            link.ask(setup).await?;
        }
        Ok(link)
    }

    pub(super) async fn give_back(&self, link: Link) -> io::Result<()> {
        let Some(idle) = &self.0.idle else { return link.close().await };
        idle.lock().unwrap().push(link);
        Ok(())
    }
}
