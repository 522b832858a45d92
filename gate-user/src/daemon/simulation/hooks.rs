//! One connection, with the calls that the hooks make for it.

use std::cell::Cell;

use gate_common::{
    admit::{self, Env},
    backend::Sender,
    conn::{Action, Conn},
    origin::Origin,
    record::{RecordId, State},
    segment::{Segment, Seq},
    stats::Stats,
    table::{Entry, Table},
    task::Task,
    time::Nanos,
    wire::Status,
};

use crate::kernel::table::SharedTable;

/// Of each request and each reply.
const LEN: u32 = 64;

pub struct Kernel {
    pub table: SharedTable,
    pub now: Cell<Nanos>,
}

impl Env for Kernel {
    fn table(&self) -> &Table {
        &self.table
    }

    fn stats(&self) -> &Stats {
        self.table.stats(0)
    }

    fn now(&self) -> Nanos {
        self.now.get()
    }

    fn reweigh(&self, _: u32) {}
}

pub struct Socket {
    pub pid: u32,
    /// Its backend's, in its life.
    pub cpu: Nanos,
    origin: Origin,
    conn: Conn,
    record: RecordId,
    /// The next byte of each direction.
    client: Seq,
    server: Seq,
}

impl Socket {
    pub fn new(pid: u32, origin: Origin) -> Self {
        let (cpu, conn, client, server) = Default::default();
        Self { pid, cpu, origin, conn, record: RecordId::NONE, client, server }
    }

    /// Gives its record if the SYN is parked.
    pub fn syn(&mut self, kernel: &Kernel) -> Option<RecordId> {
        let entry = admit::offer(kernel, self.origin, Seq(self.pid))?;
        self.record = entry.id;
        (!admit::take_slot(kernel, &entry, self.origin)).then(|| self.park(&entry, kernel))?
    }

    fn park(&self, entry: &Entry, kernel: &Kernel) -> Option<RecordId> {
        admit::must_wait(kernel, entry, self.origin).then(|| admit::join_line(entry))?;
        Some(entry.id)
    }

    /// The client answers the server's SYN with a reset.
    pub fn reset(&self, kernel: &Kernel) {
        if let Some(entry) = kernel.table.find(self.record) {
            admit::withdraw(kernel, &entry);
        }
    }

    pub fn log_in(&mut self, kernel: &Kernel) {
        let known = kernel.table.find(self.record).filter(|entry| entry.state() == State::Holding);
        self.conn.establish(self.origin, self.server, known, kernel);
        kernel.stats().handshakes_completed.add(1);
        kernel.table.tasks().enrol(self.pid, self.cpu);
        self.conn.accepted(kernel);
        self.ask(kernel);
        self.answer(Status::Idle, kernel);
    }

    pub fn task<'k>(&self, kernel: &'k Kernel) -> Option<&'k Task> {
        kernel.table.tasks().get(self.pid)
    }

    /// Gives its record if the request is parked.
    pub fn ask(&mut self, kernel: &Kernel) -> Option<RecordId> {
        let segment = Segment::data(self.client, self.server, LEN);
        self.client = segment.end();
        let action = self.conn.receive(&segment, &[0; LEN as usize][..], kernel);
        let entry = (action != Action::Pass).then(|| self.conn.claim(kernel))??;
        action.take_slot(&entry, self.origin, kernel).err()?;
        self.park(&entry, kernel)
    }

    pub fn answer(&mut self, status: Status, kernel: &Kernel) {
        let segment = Segment::data(self.server, self.client, LEN);
        self.server = segment.end();
        self.conn.reply(&segment, status, Sender { pid: self.pid, cpu: self.cpu }, kernel);
    }

    pub fn hang_up(&mut self, kernel: &Kernel) {
        self.conn.hang_up(&Segment::data(self.client, self.server, 0), kernel);
    }

    pub fn close(&mut self, kernel: &Kernel) {
        self.conn.close(kernel);
        self.task(kernel).map(Task::forget);
    }
}
