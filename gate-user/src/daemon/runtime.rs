//! What the threads that accept connections have in common.

use std::time::Duration;

use anyhow::Result;
use tokio::runtime::{Builder, Runtime};

/// The pause after a failed `accept`, which would fail again at once.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(10);

pub fn on_this_thread() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}
