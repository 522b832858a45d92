//! Waiting for things to happen, in place of sleeping and hoping.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

/// Long enough that only a hang runs it out, on however slow a machine.
pub const HANG: Duration = Duration::from_secs(40);

const POLL: Duration = Duration::from_millis(10);

pub fn until(what: &str, mut happened: impl FnMut() -> Result<bool>) -> Result<()> {
    until_some(what, || Ok(happened()?.then_some(())))
}

pub fn until_some<T>(what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = look()? {
            return Ok(found);
        }
        ensure!(start.elapsed() < HANG, "gave up waiting until {what}");
        thread::sleep(POLL);
    }
}
