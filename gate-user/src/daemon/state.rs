//! What one gate's threads have in common. The grant thread never waits for any of these locks.

use std::{
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::Result;
use gate_common::{
    origin::{ClassId, ClientId},
    slots::Lane,
};

use super::{classes::Classes, inbox::Inbox};
use crate::{
    activity::Throttle,
    admission::{Plan, episodes::pileup::Pileup, headroom::Occupancy},
    config::GateConfig,
    kernel::{discover::Server, sched::Source, table::SharedTable, wake::Wake},
    snapshot::{Depths, Distribution, StatementsSnapshot},
};

pub struct GateState {
    pub port: u16,
    pub table: SharedTable,
    pub sched_source: Source,
    /// Replaced whole when the config changes.
    pub classes: Mutex<Arc<Classes>>,
    /// The grant thread's view, as of its last turn.
    pub report: Mutex<Report>,
    /// Why the gate is not attached, if it is not.
    pub detached: Mutex<Option<String>>,
    /// Why replies under TLS cannot be read, if they cannot.
    pub tls_unreadable: Mutex<Option<String>>,
    /// Why statements cannot yield, if they cannot.
    pub cannot_yield: Mutex<Option<String>>,
    /// Why the server's limit on connections is not known, if it has one that is not.
    pub limit_unknown: Mutex<Option<String>>,
    /// One that the gate has attached to, until the survey thread takes it.
    pub new_server: Mutex<Option<Server>>,
    /// The grant thread wants the next survey to list the open connections.
    pub wants_connections: AtomicBool,
    /// The statements that were asleep at the last tick, and what the last survey made of them.
    pub sleepers: AtomicUsize,
    pub pileup: Mutex<Option<Pileup>>,
    /// Those in force. The watch thread follows within a tick.
    pub throttles: Mutex<Vec<Throttle>>,
    pub statements: Mutex<StatementsSnapshot>,
    pub inbox: Mutex<Inbox>,
    pub grant_thread: Wake,
    pub survey_thread: Wake,
    yielding: AtomicUsize,
    stopping: AtomicBool,
}

impl GateState {
    pub fn new(config: GateConfig, table: SharedTable, sched_source: Source) -> Result<Self> {
        Ok(Self {
            port: config.port(),
            table,
            sched_source,
            classes: Arc::new(Classes::new(config)).into(),
            report: Report::new(Plan::open(1.0)).into(),
            detached: Mutex::default(),
            tls_unreadable: Mutex::default(),
            cannot_yield: Mutex::default(),
            limit_unknown: Mutex::default(),
            new_server: Mutex::default(),
            wants_connections: AtomicBool::default(),
            sleepers: AtomicUsize::default(),
            pileup: Mutex::default(),
            throttles: Mutex::default(),
            statements: Mutex::default(),
            inbox: Mutex::default(),
            grant_thread: Wake::new()?,
            survey_thread: Wake::new()?,
            yielding: AtomicUsize::default(),
            stopping: AtomicBool::default(),
        })
    }

    pub fn classes(&self) -> Arc<Classes> {
        self.classes.lock().unwrap().clone()
    }

    pub fn name(&self) -> String {
        self.classes().config.name().into()
    }

    /// The grant thread follows at once, and the watch thread within a tick.
    pub fn configure(&self, config: GateConfig) {
        let next = Arc::new(self.classes().succeeded_by(config));
        *self.classes.lock().unwrap() = next;
        self.grant_thread.wake();
    }

    pub fn is_attached(&self) -> bool {
        self.detached.lock().unwrap().is_none()
    }

    /// The tasks whose weights are lowered now.
    pub fn yielding(&self) -> usize {
        self.yielding.load(Relaxed)
    }

    pub fn set_yielding(&self, tasks: usize) {
        self.yielding.store(tasks, Relaxed);
    }

    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
        self.grant_thread.wake();
        self.survey_thread.wake();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }
}

/// What only the grant thread knows.
#[derive(Clone, Debug)]
pub struct Report {
    pub plan: Plan,
    pub parked: [u64; Lane::COUNT],
    pub valve_depth: Depths,
    pub valve_overflows: u64,
    pub elastic_share: f64,
    pub valves: Vec<HeavyValve>,
    pub occupancy: Option<Occupancy>,
    /// By class id, as far as any has been used.
    pub classes: Vec<ClassReport>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ClassReport {
    pub parked: u64,
    pub sojourn: Distribution,
}

#[derive(Clone, Copy, Debug)]
pub struct HeavyValve {
    pub client: ClientId,
    pub address: IpAddr,
    pub class: ClassId,
    pub per_second: f64,
    pub waiters: usize,
}

impl Report {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            parked: Default::default(),
            valve_depth: Depths::default(),
            valve_overflows: 0,
            elastic_share: 0.0,
            valves: Vec::new(),
            occupancy: None,
            classes: Vec::new(),
        }
    }

    pub fn class(&mut self, id: ClassId) -> &mut ClassReport {
        self.classes.resize(self.classes.len().max(id.index() + 1), ClassReport::default());
        &mut self.classes[id.index()]
    }
}
