//! The lab's own clients: a [`Load`] of new connections, an application's [`Requests`], a
//! closed-loop [`Pool`] and a lone [`Session`].

mod application;
mod connections;
mod conversation;
pub mod dialling;
mod load;
mod pests;
mod pool;
mod program;
mod report;
mod requests;
mod script;
mod session;

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::JoinHandle,
    time::timeout,
};

pub use application::{Application, Client, Part};
pub use connections::Connections;
pub use conversation::{Conversation, Pending};
pub use load::{Arrivals, Load, RunningLoad};
pub use pests::{Endpoint, Manner, Pests};
pub use pool::{Pool, Step};
pub use report::{Report, Summary};
pub use requests::{RequestKind, Requests};
pub use session::Session;

pub use crate::wire::RESET;
use crate::{
    place::Place,
    wait::HANG,
    wire::{Destination, Link},
};

/// One thread on which all clients run, so that the caller is free to block.
pub struct Clients {
    runtime: Runtime,
}

impl Clients {
    /// Clients on the caller's own host.
    pub fn here() -> Result<Self> {
        Self::new(|| {})
    }

    pub fn at(place: &Place) -> Result<Self> {
        let place = place.clone();
        Self::new(move || place.enter().expect("a place can be entered"))
    }

    fn new(settle: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        // An unanswered storm keeps thousands of sockets open.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .on_thread_start(settle)
            .enable_all()
            .build()?;
        Ok(Self { runtime })
    }

    /// Asks one query, on a connection of its own.
    pub fn ask(&self, destination: &Destination, query: &str) -> Result<Vec<String>> {
        let (destination, query) = (destination.clone(), query.to_owned());
        Ok(Task::spawn(self.handle(), async move { Link::visit(&destination, &query).await })
            .join()??)
    }

    /// The queries per second of two clients in closed loop, with a connection for each query.
    pub fn capacity(&self, destination: &Destination, query: &str, span: Duration) -> Result<f64> {
        let start = Instant::now();
        let clients = [(); 2].map(|()| {
            let (destination, query) = (destination.clone(), query.to_owned());
            Task::spawn(self.handle(), async move {
                let mut answers = 0.0;
                while start.elapsed() < span {
                    Link::visit(&destination, &query).await?;
                    answers += 1.0;
                }
                io::Result::Ok(answers)
            })
        });
        let mut answers = 0.0;
        for client in clients {
            answers += client.join_within(span + HANG)??;
        }
        Ok(answers / start.elapsed().as_secs_f64())
    }

    fn open(&self, destination: Destination) -> Result<Link> {
        Ok(Task::spawn(self.handle(), async move { Link::open(&destination).await }).join()??)
    }

    pub(crate) fn handle(&self) -> &Handle {
        self.runtime.handle()
    }
}

/// Work on the clients' thread, which is where a socket must be made. Dropping it ends it.
pub(crate) struct Task<T> {
    runtime: Handle,
    work: JoinHandle<T>,
}

impl<T: Send + 'static> Task<T> {
    pub(crate) fn spawn(runtime: &Handle, work: impl Future<Output = T> + Send + 'static) -> Self {
        Self { runtime: runtime.clone(), work: runtime.spawn(work) }
    }

    fn join(self) -> Result<T> {
        self.join_within(HANG)
    }

    fn join_within(mut self, limit: Duration) -> Result<T> {
        Ok(block_on(&self.runtime, limit, &mut self.work)??)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.work.abort();
    }
}

pub(crate) fn block_on<T>(
    runtime: &Handle,
    limit: Duration,
    work: impl Future<Output = T>,
) -> Result<T> {
    runtime.block_on(async { timeout(limit, work).await }).context("a client hangs")
}
