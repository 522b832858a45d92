//! Sleeps until there is something to read, and wakes a thread that does.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use anyhow::Result;
use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::eventfd::{EfdFlags, EventFd},
};

/// Tells which can be read. An interruption only makes for an early return.
pub fn wait_to_read<const N: usize>(fds: [BorrowedFd; N], timeout: Duration) -> [bool; N] {
    let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    let _ = ppoll(&mut fds, Some(timeout.into()), None);
    fds.map(|fd| fd.any() == Some(true))
}

pub struct Wake(EventFd);

impl Wake {
    pub fn new() -> Result<Self> {
        Ok(Self(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?))
    }

    pub fn wake(&self) {
        // It fails only when called so often that the thread is sure to wake.
        let _ = self.0.write(1);
    }

    pub fn clear(&self) {
        let _ = self.0.read();
    }
}

impl AsFd for Wake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
