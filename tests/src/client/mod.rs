//! The lab's own clients: an open-loop [`Load`], a closed-loop [`Pool`] and a lone [`Session`].

mod load;
mod pool;
mod report;
mod session;

use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::JoinHandle,
    time::timeout,
};

pub use load::{Arrivals, Load, RESET, RunningLoad};
pub use pool::{Pool, Step};
pub use report::{Report, Summary};
pub use session::Session;

use crate::{place::Place, wait::HANG};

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

    fn handle(&self) -> &Handle {
        self.runtime.handle()
    }
}

/// Work on the clients' thread, which is where a socket must be made. Dropping it ends it.
struct Task<T> {
    runtime: Handle,
    work: JoinHandle<T>,
}

impl<T: Send + 'static> Task<T> {
    fn spawn(runtime: &Handle, work: impl Future<Output = T> + Send + 'static) -> Self {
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

fn block_on<T>(runtime: &Handle, limit: Duration, work: impl Future<Output = T>) -> Result<T> {
    runtime.block_on(async { timeout(limit, work).await }).context("a client hangs")
}
