//! Counters that the kernel side keeps per CPU, and the daemon adds up.

use crate::{origin::CLASSES, slots::Lane, task::Stall, time::Nanos, word::Word};

/// Why something that should have waited was let through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum FailOpen {
    StaleHeartbeat,
    RingFull,
    TableFull,
    /// Too large, or with TCP options that a replay would not be faithful to.
    Unreplayable,
    LongestWait,
    /// A replay was not delivered, or the parked copy was damaged.
    ReplayMissed,
    /// The database has not answered new connections lately, so the gate must not speak for it.
    DatabaseSilent,
    /// Its SYN ended a TIME_WAIT, and this kernel mishandles the drop of one.
    TimeWait,
}

impl FailOpen {
    pub const ALL: [Self; 8] = [
        Self::StaleHeartbeat,
        Self::RingFull,
        Self::TableFull,
        Self::Unreplayable,
        Self::LongestWait,
        Self::ReplayMissed,
        Self::DatabaseSilent,
        Self::TimeWait,
    ];
}

/// Durations, in two buckets per doubling from 1 µs to 13 s, and one for anything longer.
#[repr(C)]
pub struct Histogram {
    pub buckets: [Word; Self::BUCKETS],
    pub sum: Word,
}

impl Histogram {
    pub const BUCKETS: usize = 49;

    /// The end of each bucket but the last, which has none.
    pub const fn bound(bucket: usize) -> Nanos {
        Nanos((2 + (bucket as u64 & 1)) << (9 + bucket / 2))
    }

    pub fn bucket(value: Nanos) -> usize {
        let half_micros = value.0 >> 9;
        // BPF cannot count leading zeros, and a branching search would multiply the verifier's
        // paths, so this search is arithmetic.
        let mut log = 0;
        for step in [32, 16, 8, 4, 2, 1] {
            log += ((half_micros >> log >> step).wrapping_neg() >> 63) * step;
        }
        let below = log.saturating_sub(1);
        let bucket = (2 * below + (half_micros >> below)).saturating_sub(1);
        bucket.min(Self::BUCKETS as u64 - 1) as usize
    }

    pub fn record(&self, value: Nanos) {
        if let Some(bucket) = self.buckets.get(opaque(Self::bucket(value))) {
            bucket.add(1);
            self.sum.add(value.0);
        }
    }
}

/// Hides a value's origin from the compiler, which would otherwise drop the bounds check that the
/// verifier needs to see.
pub fn opaque<T: Copy>(value: T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(&value) }
}

/// No more of a stall lies in the daemon's tick that it ends in.
const MAX_STALL: Nanos = Nanos::millis(100);

/// Holds that ended because the work was done.
#[repr(C)]
pub struct Holds {
    pub count: Word,
    pub nanos: Word,
}

#[repr(C, align(64))]
pub struct Stats {
    /// New connections.
    pub offered: [Word; CLASSES],
    /// Those beside them that the kernel side turned away by itself.
    pub rejected: [Word; CLASSES],
    /// While observing: what found no slot, and the new connections among them in an overload.
    pub would_wait: [Word; CLASSES],
    pub at_risk: [Word; CLASSES],
    /// New connections that went on to finish their handshake with the database.
    pub established: Word,
    /// New connections whose clients gave up unanswered.
    pub left: Word,
    /// With the database or the refuser: SYNs that were answered, and what came of them.
    pub handshakes_begun: Word,
    pub handshakes_completed: Word,
    pub handshakes_reset: Word,
    pub requests: Word,
    /// How often a client spoke after the server had, which is about the number of statements.
    pub turns: Word,
    /// Requests on connections whose replies the gate has never understood.
    pub unreadable_requests: Word,
    /// Those among them that are under TLS.
    pub unreadable_tls_requests: Word,
    /// How often a client spoke under TLS, which is about how often the probe fires.
    pub tls_turns: Word,
    pub fail_open: [Word; FailOpen::ALL.len()],
    pub finished: [Holds; Lane::COUNT],
    pub lapses: [Word; Lane::COUNT],
    /// The CPU time of elastic requests.
    pub elastic_nanos: Word,
    /// The time that the database waited for outsiders who would have taken more.
    pub neighbour_nanos: Word,
    /// When an outsider took this CPU from the database, if one has it now.
    pub displaced_at: Word,
    /// Waits for a disk that have ended, of any of the database's tasks, and their time.
    pub disk_waits: Word,
    pub disk_nanos: Word,
    /// The time that clients' backends were held up by a disk, and by anything else.
    pub stalled_on_disk: Word,
    pub stalled_otherwise: Word,
    pub longest_hold: Word,
    pub hold: Histogram,
    pub sched_latency: Histogram,
    pub accept_sojourn: Histogram,
}

impl Stats {
    pub fn failed_open(&self, reason: FailOpen) {
        self.fail_open[reason as usize].add(1);
    }

    /// A task has woken from a stall.
    pub fn stalled(&self, stall: Stall, time: Nanos, serves_client: bool) {
        let counted = if serves_client { time.min(MAX_STALL).0 } else { 0 };
        if stall == Stall::Disk {
            self.disk_waits.add(1);
            self.disk_nanos.add(time.0);
            self.stalled_on_disk.add(counted);
        } else {
            self.stalled_otherwise.add(counted);
        }
    }

    pub(crate) fn finished(&self, lane: Lane) -> &Holds {
        &self.finished[lane.index()]
    }

    pub(crate) fn held(&self, hold: Nanos) {
        self.hold.record(hold);
        if hold.0 > self.longest_hold.get() {
            self.longest_hold.set(hold.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_ends_at_its_bound() {
        assert_eq!(Histogram::bucket(Nanos(0)), 0);
        for bucket in 0..Histogram::BUCKETS - 1 {
            let bound = Histogram::bound(bucket);
            assert_eq!(Histogram::bucket(Nanos(bound.0 - 1)), bucket);
            assert_eq!(Histogram::bucket(bound), bucket + 1);
        }
        assert_eq!(Histogram::bucket(Nanos(u64::MAX)), Histogram::BUCKETS - 1);
    }
}
