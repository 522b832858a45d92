//! Wakes a thread that sleeps in `poll`.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use nix::sys::eventfd::{EfdFlags, EventFd};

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
