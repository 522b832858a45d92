//! Hands one value at a time from thread to thread, and never waits.
//!
//! The standard channels spin while the other end is half way through a call. A real-time thread
//! that has preempted that end on the same CPU would spin for ever, and take the CPU with it.

use std::sync::{Arc, Mutex};

/// Clones share one place. A call that finds the other end inside does nothing, so a sender wakes
/// the receiver afterwards.
pub struct Mailbox<T>(Arc<Mutex<Option<T>>>);

impl<T> Mailbox<T> {
    /// False if the value is dropped. A thread that has not taken the last one is better off
    /// without a backlog.
    pub fn offer(&self, value: T) -> bool {
        let empty = self.0.try_lock().ok().filter(|place| place.is_none());
        empty.map(|mut place| *place = Some(value)).is_some()
    }

    pub fn take(&self) -> Option<T> {
        self.0.try_lock().ok()?.take()
    }
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_end_waits_for_one_that_was_preempted_inside() {
        let mailbox = Mailbox::default();
        assert!(mailbox.offer(1) && !mailbox.offer(2));
        let preempted = mailbox.0.lock();
        assert_eq!((mailbox.take(), mailbox.offer(3)), (None, false));
        drop(preempted);
        assert_eq!([mailbox.take(), mailbox.take()], [Some(1), None]);
    }
}
