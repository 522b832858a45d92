//! A gate with a few pooled connections. Its methods call the table and the connections in the
//! order in which the hooks and the daemon do.

use std::{
    cell::{Cell, RefCell, UnsafeCell},
    collections::VecDeque,
};

use crate::{
    admit::{self, Env},
    backend::Sender,
    conn::{Action, Conn},
    origin::Origin,
    record::{RecordId, State},
    segment::{Segment, Seq},
    slots::{Count, Lane},
    stats::Stats,
    table::{
        Entry, Pacing, Table,
        tests::{NOW, settings, table},
    },
    time::Nanos,
    wire::Status,
    word::Word,
};

const CLIENTS: usize = 4;
/// The requests that a connection has been answered before a race.
const WARM_UP: u32 = 1;
const LANE: Lane = Lane::Requests;
/// Of each request and each reply.
const LEN: u32 = 10;

/// A client, and which of its requests.
#[derive(Clone, Copy)]
pub struct Request(usize, u32);

pub const A: Request = Request(0, WARM_UP);
pub const B: Request = Request(1, WARM_UP);
pub const C: Request = Request(2, WARM_UP);
pub const D: Request = Request(3, WARM_UP);

impl Request {
    pub const fn next(self) -> Self {
        Self(self.0, self.1 + 1)
    }
}

pub struct Host {
    table: Box<Table>,
    width: u32,
    conns: [UnsafeCell<Conn>; CLIENTS],
    /// Each client's latest record.
    ids: [Cell<RecordId>; CLIENTS],
    ring: RefCell<Vec<RecordId>>,
    /// The daemon's wake-ups. Each use of the ring begins here, which puts them in order.
    wake_ups: Word,
    queue: RefCell<VecDeque<RecordId>>,
    /// Counts a waiter, and says whether it wakes the daemon.
    pub join_line: fn(&Entry) -> bool,
}

/// The hooks' view. Each client has a row of statistics, as each CPU has.
struct Cpu<'h>(&'h Table, usize);

impl Env for Cpu<'_> {
    fn table(&self) -> &Table {
        self.0
    }

    fn stats(&self) -> &Stats {
        self.0.stats(self.1 as u32)
    }

    fn now(&self) -> Nanos {
        NOW
    }

    fn reweigh(&self, _: u32) {}
}

impl Host {
    /// These `requests` hold or wait, and the daemon has seen them and gone to sleep.
    pub fn new(width: u32, requests: &[Request]) -> Self {
        let host = Self {
            table: table(width),
            width,
            conns: Default::default(),
            ids: [const { Cell::new(RecordId::NONE) }; _],
            ring: RefCell::default(),
            wake_ups: Word::default(),
            queue: RefCell::default(),
            join_line: admit::join_line,
        };
        super::race::CONSTANT.set(settings(&host.table));
        host.table.set_pacing(Pacing::All);
        for first in (0..CLIENTS).map(|client| Request(client, 0)) {
            host.hook(first, |conn, _| conn.adopt(Origin::default(), &Segment::default()));
            host.egress(first);
        }
        requests.iter().for_each(|&request| host.ingress(request));
        host.turn();
        host
    }

    fn hook<T>(&self, Request(client, _): Request, run: impl FnOnce(&mut Conn, &Cpu) -> T) -> T {
        // SAFETY: two hooks may have this reference at once, just as they do in the kernel. Here
        // they share one thread, and change places only inside a call that is never inlined.
        run(unsafe { &mut *self.conns[client].get() }, &Cpu(&self.table, client))
    }

    fn wake_if(&self, due: bool) {
        if due {
            self.wake_ups.add(1);
        }
    }

    /// The request comes in: for the first time, again, or as a replay.
    pub fn ingress(&self, request: Request) {
        let segment = Segment { seq: Seq(request.1 * LEN), len: LEN, ..Segment::default() };
        self.hook(request, |conn, cpu| {
            let action = conn.receive(&segment, &[0; LEN as usize][..], cpu);
            if matches!(action, Action::Pass | Action::Drop) {
                return;
            }
            let entry = conn.claim(cpu).unwrap();
            self.ids[request.0].set(entry.id);
            if action.take_slot(&entry, Origin::default(), cpu).is_err() {
                self.wake_ups.add((self.join_line)(&entry).into());
                self.ring.borrow_mut().push(entry.id);
            }
        });
    }

    /// The server answers the request, and is idle.
    pub fn egress(&self, request: Request) {
        let (seq, ack) = (Seq(request.1 * LEN), Seq((request.1 + 1) * LEN));
        let segment = Segment { seq, ack, len: LEN, ..Segment::default() };
        let sender = Sender { pid: 7 + request.0 as u32, cpu: Nanos(0) };
        self.wake_if(
            self.hook(request, |conn, cpu| conn.reply(&segment, Status::Idle, sender, cpu)),
        );
    }

    pub fn close(&self, request: Request) {
        self.wake_if(self.hook(request, |conn, cpu| conn.close(cpu)));
    }

    /// The daemon wakes up, reads its ring, and grants the slots that are free.
    pub fn turn(&self) {
        self.wake_ups.set(0);
        let mut queue = self.queue.borrow_mut();
        queue.extend(self.ring.take());
        while self.count().holders < self.width
            && let Some(id) = queue.pop_front()
        {
            self.grant(id);
        }
    }

    pub fn grant(&self, id: RecordId) {
        self.table.find(id).map(|entry| entry.end_wait(State::Granted, NOW));
    }

    /// The daemon's sweep ends a hold.
    pub fn lapse(&self, id: RecordId, to: State) {
        let holder = self.table.find(id).filter(|entry| entry.state() == State::Holding);
        holder.map(|entry| entry.lapse(to, self.table.stats(CLIENTS as u32), NOW));
    }

    pub fn stop_heartbeat(&self) {
        self.table.stop();
    }

    pub fn id(&self, request: Request) -> RecordId {
        self.ids[request.0].get()
    }

    pub fn state(&self, request: Request) -> Option<State> {
        self.table.find(self.id(request)).as_ref().map(Entry::state)
    }

    pub fn count(&self) -> Count {
        self.table.slots(LANE).count()
    }

    /// What must hold after any race.
    pub fn check(&self) {
        let slots = self.table.slots(LANE);
        let weights: u64 = self.table.entries().map(|entry| entry.state().weight()).sum();
        assert_eq!(slots.count.get(), weights, "the count has drifted");
        assert!(!slots.can_grant() || self.wake_ups.get() > 0, "a waiter is stranded");
    }

    pub fn check_within_width(&self) {
        self.check();
        assert!(self.count().holders <= self.width, "there are too many holders");
    }
}
