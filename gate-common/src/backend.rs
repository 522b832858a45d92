//! Learns which task serves a connection, and how much CPU time its request has had.

use crate::time::Nanos;

/// The task that is running while a reply leaves.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub pid: u32,
    /// The CPU time that it has used in its life, as of its last switch or tick.
    pub cpu: Nanos,
}

#[derive(Debug, Default)]
#[repr(C)]
pub struct Backend {
    charged: Nanos,
    latest: Nanos,
    pid: u32,
}

impl Backend {
    pub fn pid(&self) -> Option<u32> {
        (self.pid != 0).then_some(self.pid)
    }

    /// A reply's first segment is sent by the backend itself. Later ones may be sent from an
    /// interrupt, on top of any task. True if the connection has a new backend.
    pub fn sent(&mut self, sender: Sender, begins_reply: bool) -> bool {
        let is_new = sender.pid != self.pid && begins_reply;
        if is_new {
            (self.pid, self.charged) = (sender.pid, sender.cpu);
        }
        if sender.pid == self.pid {
            self.latest = sender.cpu;
        }
        is_new
    }

    /// The CPU time since the last call.
    pub fn take_cpu(&mut self) -> Nanos {
        self.latest.since(core::mem::replace(&mut self.charged, self.latest))
    }
}
