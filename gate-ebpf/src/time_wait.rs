//! Remembers the tuples that may be in TIME_WAIT, on a kernel where their SYNs must not be dropped.
//!
//! By the time ingress sees such a SYN, the old socket has gone and left no trace.

use aya_ebpf::{macros::map, maps::LruHashMap};
use gate_common::{admit::Env, segment::Tuple, time::Nanos};

use crate::{env::Kernel, maps::setting, socket::Socket};

/// A minute in FIN_WAIT2, and another in TIME_WAIT.
const LONGEST: Nanos = Nanos::millis(125_000);

/// When the server closed each, before its client did. The daemon sizes it.
#[map]
static CLOSED: LruHashMap<Tuple, Nanos> = LruHashMap::with_max_entries(1, 0);

fn matters() -> bool {
    setting(|s| &s.spares_time_wait) != 0
}

/// The server sends its FIN.
pub fn closing(socket: Socket, kernel: &Kernel) {
    if matters() && !socket.closes_last() {
        let _ = CLOSED.insert(socket.tuple(), kernel.now(), 0);
    }
}

/// Whether this SYN may have ended a TIME_WAIT.
pub fn is_reused(tuple: Tuple, now: Nanos) -> bool {
    // SAFETY: the value is copied at once.
    matters() && unsafe { CLOSED.get(tuple) }.is_some_and(|&closed| now.since(closed) < LONGEST)
}

/// A new connection has the tuple.
pub fn forget(tuple: &Tuple) {
    if matters() {
        let _ = CLOSED.remove(tuple);
    }
}
