//! The thread that gives each task the weight of its tier, as statements turn long and end.
//!
//! It reads `/proc`, which can block, so it is not the grant thread.

use std::{
    collections::HashMap,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use tracing::warn;

use super::guardian::Guardian;
use crate::{
    admission::{TICK, Weights},
    daemon::{mailbox::Mailbox, sense::census::Roster, state::GateState},
    kernel::{
        privileges::{self, Urgency},
        table::Reweighs,
        wake::Wake,
        weight::{self, Ledger, Line, Original},
    },
};

/// The plan's weights, and whom they are for.
pub struct Orders {
    pub weights: Weights,
    pub roster: Roster,
}

/// The grant thread's end. Dropping it puts every weight back.
pub struct WeigherHandle(Arc<Shared>);

struct Shared {
    orders: Mailbox<Orders>,
    is_closed: AtomicBool,
    wake: Wake,
}

impl WeigherHandle {
    pub fn send(&self, orders: Orders) {
        self.0.orders.offer(orders);
        self.0.wake.wake();
    }
}

impl Drop for WeigherHandle {
    fn drop(&mut self) {
        self.0.is_closed.store(true, SeqCst);
        self.0.wake.wake();
    }
}

pub struct Weigher {
    state: Arc<GateState>,
    events: Reweighs,
    shared: Arc<Shared>,
    orders: Option<(Orders, Instant)>,
    lowered: HashMap<u32, Lowered>,
    guardian: Guardian,
    ledger: Ledger,
}

struct Lowered {
    original: Original,
    line: Line,
    steps: u8,
}

/// Orders are not followed for longer than this, since the threads that give them may be stuck.
const ORDERS_LAST: u32 = 4;

impl Weigher {
    pub fn new(
        state: Arc<GateState>,
        events: Reweighs,
        ledger: Ledger,
    ) -> Result<(Self, WeigherHandle)> {
        let (orders, is_closed) = Default::default();
        let shared = Arc::new(Shared { orders, is_closed, wake: Wake::new()? });
        let handle = WeigherHandle(shared.clone());
        let (guardian, lowered) = (Guardian::start(&ledger)?, HashMap::new());
        Ok((Self { state, events, shared, orders: None, lowered, guardian, ledger }, handle))
    }

    pub fn run(mut self) {
        privileges::schedule(Urgency::Ahead);
        loop {
            let timeout = self.orders.is_some().then_some(TICK.into());
            let mut fds = [self.events.as_fd(), self.shared.wake.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            // An interruption only makes for an early turn.
            let _ = ppoll(&mut fds, timeout, None);
            if fds[1].any() == Some(true) {
                self.shared.wake.clear();
            }
            if self.shared.is_closed.load(SeqCst) {
                return;
            }
            // New ones or not: after such a gap, the guardian may have put every weight back.
            let are_old =
                self.orders.as_ref().is_some_and(|it| it.1.elapsed() > ORDERS_LAST * TICK);
            let result = (are_old.then_some(None).into_iter())
                .chain(self.shared.orders.take().map(Some))
                .try_for_each(|orders| self.follow(orders));
            let pids = self.events.drain();
            if let Err(error) = result.and(pids.into_iter().try_for_each(|pid| self.reweigh(pid))) {
                self.give_up(&error);
            }
        }
    }

    fn follow(&mut self, orders: Option<Orders>) -> Result<()> {
        let orders = orders.filter(|orders| !orders.weights.is_empty());
        if orders.is_some() && !self.guardian.beat() {
            self.guardian = Guardian::start(&self.ledger)?;
            ensure!(self.guardian.beat(), "the guardian of CPU weights does not stay up");
        }
        let mut pids = Vec::from_iter(self.lowered.keys().copied());
        pids.extend(orders.iter().flat_map(|orders| orders.roster.awake()));
        self.state.table.set_yielding(orders.is_some());
        self.orders = orders.map(|orders| (orders, Instant::now()));
        pids.into_iter().map(|pid| self.reweigh(pid)).fold(Ok(()), Result::and)
    }

    fn give_up(&mut self, error: &anyhow::Error) {
        let _ = self.follow(None);
        let trouble = format!("{error:#}");
        if self.state.cannot_yield.lock().unwrap().replace(trouble.clone()).is_none() {
            warn!(gate = self.state.name(), "statements cannot yield: {trouble}");
        }
    }

    fn reweigh(&mut self, pid: u32) -> Result<()> {
        self.undo_inheritance(pid)?;
        // Its statement may end while it is being lowered, before the hooks know to say so.
        for _ in 0..2 {
            let steps = self.orders.as_ref().and_then(|(orders, _)| {
                Some(weight::steps_for(orders.weights.of(orders.roster.tier(pid)?)))
            });
            self.set(pid, steps.unwrap_or(0)).context("cannot change a backend's CPU weight")?;
        }
        Ok(())
    }

    fn undo_inheritance(&mut self, pid: u32) -> Result<()> {
        let Some(task) = self.state.table.tasks().get(pid) else { return Ok(()) };
        let Some(parent) = task.take_inheritance() else { return Ok(()) };
        let parent =
            self.lowered.get(&parent).map(|it| it.original).or_else(|| Original::read(parent));
        parent.and_then(|parent| parent.of_child(pid)).map_or(Ok(()), |it| it.lower_by(0))?;
        task.set_lowered(false);
        Ok(())
    }

    fn set(&mut self, pid: u32, steps: u8) -> Result<()> {
        let task = self.state.table.tasks().get(pid);
        let mark = |lowered| task.inspect(|task| task.set_lowered(lowered));
        if steps > 0 && !self.lowered.contains_key(&pid) {
            let Some(original) = Original::read(pid) else { return Ok(()) };
            let line = self.ledger.enter(original)?;
            self.lowered.insert(pid, Lowered { original, line, steps: 0 });
        }
        let Some(lowered) = self.lowered.get_mut(&pid) else { return Ok(()) };
        if std::mem::replace(&mut lowered.steps, steps) != steps {
            mark(true);
            lowered.original.lower_by(steps)?;
        }
        if steps == 0
            && let Some(Lowered { line, .. }) = self.lowered.remove(&pid)
        {
            mark(false);
            self.ledger.strike(line);
        }
        self.state.set_yielding(self.lowered.len());
        Ok(())
    }
}
