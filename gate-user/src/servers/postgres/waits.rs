//! What a backend that sleeps is waiting for.

use crate::kernel::{memory, symbols::Symbols};

/// It points to the backend's wait event. PostgreSQL exports it from version 14 on.
const WAIT_EVENT: &str = "my_wait_event_info";
/// The highest byte of a wait event is its class.
const CLASS_IO: u32 = 0x0a;

/// From version 18 on, a backend may leave its reads to I/O workers, and wait for them in a sleep
/// that the kernel cannot tell from one for a lock.
#[derive(Clone, Copy)]
pub struct WaitEvents(u64);

impl WaitEvents {
    /// None for a server whose backends read for themselves.
    pub fn of(postmaster: u32) -> Option<Self> {
        let symbols = Symbols::read(postmaster, &[WAIT_EVENT, "io_method"]).ok()?;
        symbols.get("io_method").and(symbols.get(WAIT_EVENT)).ok().map(|it| Self(it.address))
    }

    pub fn is_io(self, pid: u32) -> bool {
        let event = memory::words(pid, [self.0]).and_then(|address| memory::words(pid, address));
        event.is_some_and(|[event]| event as u32 >> 24 == CLASS_IO)
    }
}
