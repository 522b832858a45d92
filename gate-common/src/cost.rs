//! A connection's cost: the CPU time that its recent requests took.

use crate::time::Nanos;

/// The task that is running while a reply leaves.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: u32,
    /// The CPU time that it has used in its life, as of its last switch or tick.
    pub cpu: Nanos,
}

/// Learns which backend serves a connection, and what its requests cost.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Meter {
    at_idle: Nanos,
    latest: Nanos,
    /// The last three requests, in microseconds.
    samples: [u32; 3],
    pid: u32,
}

impl Meter {
    pub fn pid(&self) -> Option<u32> {
        (self.pid != 0).then_some(self.pid)
    }

    /// The median, so that one long query does not change how the next ones are treated.
    pub fn cost(&self) -> Nanos {
        let [a, b, c] = self.samples;
        Nanos::micros(a.min(b).max(a.max(b).min(c)).into())
    }

    /// A reply's first segment is sent by the backend itself. Later ones may be sent from an
    /// interrupt, on top of any task.
    pub fn sent(&mut self, task: Task, begins_reply: bool) {
        if task.pid == self.pid {
            self.latest = task.cpu;
        } else if begins_reply {
            (self.pid, self.at_idle, self.latest) = (task.pid, task.cpu, task.cpu);
        }
    }

    /// The CPU time of the request so far.
    pub fn spent(&self) -> Nanos {
        self.latest.since(self.at_idle)
    }

    /// Closes the account of one request.
    pub fn answered(&mut self) {
        let micros = self.spent().0 / 1_000;
        self.samples = [micros.min(u32::MAX.into()) as u32, self.samples[0], self.samples[1]];
        self.at_idle = self.latest;
    }

    /// Makes the next two requests cheap, whatever they cost.
    pub fn forget(&mut self) {
        self.samples = [0; 3];
        self.at_idle = self.latest;
    }
}
