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
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tracing::warn;

use super::guardian::Guardian;
use crate::{
    admission::{TICK, Weights},
    daemon::{mailbox::Mailbox, sense::census::Roster, state::GateState},
    kernel::{
        privileges::{self, Urgency},
        table::PidRing,
        wake::{Wake, wait_to_read},
        weight::{self, Ledger, Line, Original},
    },
};

/// The plan's weights, and whom they are for.
pub struct Orders {
    pub weights: Weights,
    pub roster: Roster,
}

impl Orders {
    pub fn is_empty(&self) -> bool {
        self.weights.is_empty() && self.roster.hurried.is_none()
    }

    /// How much nicer a task is to be than it was.
    fn steps(&self, pid: u32) -> i8 {
        if self.roster.hurried == Some(pid) {
            return weight::HURRY;
        }
        self.roster.tier(pid).map_or(0, |tier| weight::steps_for(self.weights.of(tier)))
    }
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
    events: PidRing,
    shared: Arc<Shared>,
    orders: Option<(Orders, Instant)>,
    changed: HashMap<u32, Changed>,
    guardian: Guardian,
    ledger: Ledger,
}

struct Changed {
    original: Original,
    line: Line,
    steps: i8,
}

/// Orders are not followed for longer than this, since the threads that give them may be stuck.
const ORDERS_LAST: u32 = 4;
/// With no orders, only a wake-up matters.
const IDLE_PAUSE: Duration = Duration::from_secs(3600);

impl Weigher {
    pub fn new(
        state: Arc<GateState>,
        events: PidRing,
        ledger: Ledger,
    ) -> Result<(Self, WeigherHandle)> {
        let (orders, is_closed) = Default::default();
        let shared = Arc::new(Shared { orders, is_closed, wake: Wake::new()? });
        let handle = WeigherHandle(shared.clone());
        let (guardian, changed) = (Guardian::start(&ledger)?, HashMap::new());
        Ok((Self { state, events, shared, orders: None, changed, guardian, ledger }, handle))
    }

    pub fn run(mut self) {
        privileges::schedule(Urgency::Ahead);
        loop {
            let timeout = if self.orders.is_some() { TICK } else { IDLE_PAUSE };
            if let [_, true] =
                wait_to_read([self.events.as_fd(), self.shared.wake.as_fd()], timeout)
            {
                self.shared.wake.clear();
            }
            if self.shared.is_closed.load(SeqCst) {
                return;
            }
            if let Err(error) = self.turn() {
                self.give_up(&error);
            }
        }
    }

    fn turn(&mut self) -> Result<()> {
        let pids = self.events.drain();
        // New ones or not: after such a gap, the guardian may have put every weight back.
        if self.orders.as_ref().is_some_and(|it| it.1.elapsed() > ORDERS_LAST * TICK) {
            self.follow(None)?;
        }
        if let Some(orders) = self.shared.orders.take() {
            self.follow(Some(orders))?;
        }
        pids.into_iter().try_for_each(|pid| self.reweigh(pid))
    }

    fn follow(&mut self, orders: Option<Orders>) -> Result<()> {
        let orders = orders.filter(|orders| !orders.is_empty());
        if orders.is_some() && !self.guardian.beat() {
            self.guardian = Guardian::start(&self.ledger)?;
            ensure!(self.guardian.beat(), "the guardian of CPU weights does not stay up");
        }
        let mut pids = Vec::from_iter(self.changed.keys().copied());
        pids.extend(
            orders.iter().flat_map(|orders| orders.roster.awake().chain(orders.roster.hurried)),
        );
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
            let steps = self.orders.as_ref().map_or(0, |(orders, _)| orders.steps(pid));
            self.set(pid, steps).context("cannot change a backend's CPU weight")?;
        }
        Ok(())
    }

    fn undo_inheritance(&mut self, pid: u32) -> Result<()> {
        let Some(task) = self.state.table.tasks().get(pid) else { return Ok(()) };
        let Some(parent) = task.take_inheritance() else { return Ok(()) };
        let parent =
            self.changed.get(&parent).map(|it| it.original).or_else(|| Original::read(parent));
        parent.and_then(|parent| parent.of_child(pid)).map_or(Ok(()), |it| it.nicer_by(0))?;
        task.set_lowered(false);
        Ok(())
    }

    fn set(&mut self, pid: u32, steps: i8) -> Result<()> {
        let task = self.state.table.tasks().get(pid);
        let mark = |lowered| task.inspect(|task| task.set_lowered(lowered));
        if steps != 0 && !self.changed.contains_key(&pid) {
            let Some(original) = Original::read(pid) else { return Ok(()) };
            let line = self.ledger.enter(original)?;
            self.changed.insert(pid, Changed { original, line, steps: 0 });
        }
        let Some(changed) = self.changed.get_mut(&pid) else { return Ok(()) };
        if std::mem::replace(&mut changed.steps, steps) != steps {
            mark(true);
            changed.original.nicer_by(steps)?;
        }
        if steps == 0
            && let Some(Changed { line, .. }) = self.changed.remove(&pid)
        {
            mark(false);
            self.ledger.strike(line);
        }
        let hurried = self.orders.as_ref().and_then(|(orders, _)| orders.roster.hurried);
        let is_hurrying = hurried.is_some_and(|pid| self.changed.contains_key(&pid));
        self.state.set_yielding(self.changed.len() - usize::from(is_hurrying));
        Ok(())
    }
}
