//! Makes a cancel work on a request that the server has not seen yet. An idle backend ignores one,
//! so it must come after the request.

use std::time::{Duration, Instant};

use gate_common::{
    abi::Cancel,
    record::{Awaits, RecordId},
    table::Table,
};

use crate::{kernel::task, servers::Kind};

/// The time that a backend is given to begin a request, before its cancel follows.
const HEAD_START: Duration = Duration::from_millis(20);
/// One that is short of CPU may take longer, so a signal is repeated up to this often.
const MAX_SIGNALS: u32 = 50;

#[derive(Default)]
pub struct Cancels {
    followers: Vec<Follower>,
    signals: Vec<Signal>,
}

/// A request that is held back: one that may be a cancel until those that were parked before it
/// are in, and any until the kill of the one before it has been answered.
struct Follower {
    id: RecordId,
    since: Instant,
    due: Instant,
}

/// A signal that came too early, to be sent again.
struct Signal {
    cancel: Cancel,
    /// Which of its backend's requests it is for.
    request: u64,
    due: Instant,
    left: u32,
}

impl Cancels {
    pub fn follow(&mut self, id: RecordId, since: Instant) {
        self.followers.push(Follower { id, since, due: since });
    }

    /// The caller lets the request in. To other servers the signal means stop, and a second one
    /// makes Redis stop without saving.
    pub fn signal_again(&mut self, cancel: Cancel, table: &Table, now: Instant) {
        let (id, due) = (cancel.id, now + HEAD_START);
        if Kind::of(table.protocol()).cancels_by_signal
            && let Some(task) = table.tasks().get(cancel.pid)
            && self.signals.iter().all(|signal| id != { signal.cancel.id })
        {
            self.signals.push(Signal { cancel, request: task.requests(), due, left: MAX_SIGNALS });
        }
    }

    /// Sends the signals that are due, and gives the followers that are. `oldest` is when the
    /// request that has been parked the longest came.
    pub fn take_due(
        &mut self,
        oldest: Option<Instant>,
        table: &Table,
        now: Instant,
    ) -> Vec<RecordId> {
        self.signals.retain_mut(|signal| signal.send_if_due(table, now));
        let due = self.followers.extract_if(.., |follower| {
            if oldest.is_some_and(|oldest| oldest <= follower.since) {
                follower.due = now + HEAD_START;
            }
            let backend = table.find(follower.id).and_then(|entry| entry.record.backend());
            follower.due <= now && !table.held().has(backend)
        });
        due.map(|follower| follower.id).collect()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = RecordId> {
        self.followers.drain(..).map(|follower| follower.id)
    }

    pub fn is_empty(&self) -> bool {
        self.followers.is_empty() && self.signals.is_empty()
    }
}

impl Signal {
    /// False once the request has been answered.
    fn send_if_due(&mut self, table: &Table, now: Instant) -> bool {
        let Cancel { id, pid } = self.cancel;
        let goes_on = table.find(id).is_some_and(|entry| entry.record.awaits() != Awaits::Client)
            && table.tasks().get(pid).is_some_and(|task| task.requests() == self.request);
        if goes_on && self.due <= now {
            task::interrupt(pid);
            (self.due, self.left) = (now + HEAD_START, self.left - 1);
        }
        goes_on && self.left > 0
    }
}

#[cfg(test)]
mod tests {
    use gate_common::{time::Nanos, wire::Protocol};

    use super::*;
    use crate::kernel::table::SharedTable;

    #[test]
    fn a_signal_is_repeated_only_where_it_is_a_cancel() {
        let (table, cancel) = (SharedTable::detached(), Cancel { id: RecordId::NONE, pid: 7 });
        table.tasks().enrol(cancel.pid, Nanos(0));
        for &protocol in Protocol::ALL {
            let mut cancels = Cancels::default();
            table.set_protocol(protocol);
            cancels.signal_again(cancel, &table, Instant::now());
            assert_eq!(cancels.is_empty(), protocol != Protocol::Postgres, "{protocol:?}");
        }
    }
}
