//! The backends whose next request is held back, because a kill for their present one is on its way.

use crate::{stats::opaque, word::Word};

/// By PID. A kill waits while another backend has its place.
const PLACES: usize = 64;

#[repr(C, align(64))]
pub struct Held([Word; PLACES]);

impl Held {
    fn place(&self, pid: u32) -> &Word {
        &self.0[opaque(pid as usize) % PLACES]
    }

    /// False if the place is taken.
    pub fn hold(&self, pid: u32) -> bool {
        self.place(pid).compare_exchange(0, pid.into())
    }

    pub fn release(&self, pid: u32) {
        self.place(pid).compare_exchange(pid.into(), 0);
    }

    pub fn release_all(&self) {
        self.0.iter().for_each(|place| place.set(0));
    }

    pub fn has(&self, pid: Option<u32>) -> bool {
        pid.is_some_and(|pid| self.place(pid).get() == u64::from(pid))
    }
}
