//! One gate's work on statements, each tick: look, act, and keep the probe or the killer as needed.

use std::{
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use gate_common::{time::Nanos, wire::Protocol};
use tracing::{info, warn};

use super::{
    act::{killer::Killer, statements::Enforcer},
    classes::Classes,
    sense::{
        census::Roster,
        disk::DiskReading,
        labels::Labels,
        sampler::{Sampler, Scene},
    },
};
use crate::{
    activity::{Activity, Throttle},
    admission::{Load, Mode},
    kernel::{
        hooks::{Hooks, Links},
        privileges, symbols,
        table::{PidRing, SharedStatements, SharedTable},
    },
    servers::Layout,
};

/// A server that cannot be read or probed is tried again after at most this many ticks.
const RETRY_TICKS: u32 = 50;

pub struct Statements {
    table: Arc<SharedStatements>,
    tasks: SharedTable,
    starts: Arc<Mutex<PidRing>>,
    labels: Labels,
    /// What `labels` was made of.
    configured: Option<(Arc<Classes>, Vec<Throttle>)>,
    enforcer: Enforcer,
    /// None unless the server runs SQL.
    server: Option<Server>,
}

struct Server {
    pid: u32,
    protocol: Protocol,
    /// Or why it cannot be read.
    sampler: Result<Sampler, String>,
    /// Why it cannot be probed.
    unrefusable: Option<String>,
    probe: Option<Links>,
    /// The kernel takes a third of a second over that, which is too long to miss ticks for.
    detaching: Option<JoinHandle<()>>,
    /// Only while the operator allows statements to be stopped.
    killer: Option<Killer>,
    /// The server's thread that runs its kills, while it judges statements.
    admin_thread: Option<u32>,
    retry_in: u32,
    failures: u32,
}

impl Statements {
    pub fn new(table: SharedStatements, tasks: SharedTable, starts: PidRing) -> Self {
        let starts = Arc::new(starts.into());
        let (labels, enforcer) = Default::default();
        Self {
            table: table.into(),
            tasks,
            starts,
            labels,
            configured: None,
            enforcer,
            server: None,
        }
    }

    /// Turns to another server.
    pub fn follow(&mut self, protocol: Protocol, pid: u32, sees_tasks: bool, gate: &str) {
        self.server = Layout::exists_for(protocol).then(|| Server {
            pid,
            protocol,
            sampler: Err("the scheduler is not traced from the host".into()),
            unrefusable: None,
            probe: None,
            detaching: None,
            killer: None,
            admin_thread: None,
            failures: 0,
            retry_in: if sees_tasks { 0 } else { u32::MAX },
        });
        self.enforcer.forget(&self.table);
        self.tasks.announce_starts(false);
        self.enforcer.start_afresh();
        // Reading its program takes some 10 ms, which a tick would take ahead of the database.
        if let Some(server) = &mut self.server {
            server.retry(&self.table, gate);
        }
    }

    pub fn tick(
        &mut self,
        roster: &Roster,
        load: &Load,
        disk: &DiskReading,
        throttles: &[Throttle],
        now: Nanos,
    ) -> Activity {
        let classes = &roster.classes;
        let enforces = classes.config.policy().mode == Mode::Enforce;
        self.configure(classes, if enforces { throttles } else { &[] });
        let Some(server) = &mut self.server else { return Activity::default() };
        server.retry(&self.table, classes.config.name());
        let sampler = match &mut server.sampler {
            Ok(sampler) => sampler,
            Err(why) => {
                let why = Some(why.clone());
                return Activity {
                    unreadable: why.clone(),
                    unrefusable: why,
                    ..Activity::default()
                };
            }
        };
        let table = &**self.table;
        let is_probing = server.probe.is_some() || server.admin_thread.is_some();
        let scene =
            Scene { roster, labels: &self.labels, table, is_probing, cpus: load.cpus, disk, now };
        if is_probing {
            table.reap(|pid, _| roster.task(pid).is_none() && sampler.layout.glance(pid).is_none());
        }
        let observed = sampler.sample(scene);
        let refusals = self.enforcer.tick(&observed, load, &sampler.layout, scene);
        Activity {
            samples: observed.into_iter().map(|it| it.sample).collect(),
            refusals,
            shedding: self.enforcer.is_shedding,
            probing: is_probing,
            lacks_applications: server.protocol != Protocol::Postgres,
            queued: Default::default(),
            unreadable: None,
            unrefusable: server.unrefusable.clone().or_else(|| server.killer.as_ref()?.trouble()),
        }
    }

    pub fn admin_thread(&self) -> Option<u32> {
        self.server.as_ref()?.admin_thread
    }

    /// Attaches or detaches the probe.
    pub fn settle_probe(&mut self, hooks: &mut Hooks, classes: &Classes, cpus: f64) {
        self.settle_killer(classes, cpus);
        let Some(server) = &mut self.server else { return };
        if server.detaching.take_if(|thread| thread.is_finished()).is_some() {
            self.enforcer.forget(&self.table);
        }
        if let Some(links) = server.probe.take_if(|_| !self.enforcer.wants_probe) {
            self.table.beat(Nanos(0));
            // Without a thread, the links go at once, and the next detach tidies up.
            server.detaching = thread::Builder::new().spawn(|| drop(links)).ok();
        }
        let (Ok(sampler), None, None, None) =
            (&server.sampler, &server.probe, &server.detaching, &server.unrefusable)
        else {
            return;
        };
        let Layout::Postgres(layout) = &*sampler.layout else { return };
        let probes = &layout.probes;
        let result = if self.enforcer.wants_probe {
            let links = hooks.probe_statements(&symbols::executable(server.pid), probes);
            links.map(|links| server.probe = Some(links))
        } else if classes.may_refuse_statements() {
            // Loading takes 30 ms, which an overload has not to spare.
            probes.iter().try_for_each(|(program, _)| hooks.load_probe(program))
        } else {
            Ok(())
        };
        if let Err(error) = result {
            warn!(gate = classes.config.name(), "statements cannot be refused: {error:#}");
            (server.unrefusable, server.retry_in) = (Some(format!("{error:#}")), RETRY_TICKS);
        }
    }

    /// The killer logs in ahead of need, since an overloaded server may have no connection left.
    fn settle_killer(&mut self, classes: &Classes, cpus: f64) {
        let Some(server) = &mut self.server else { return };
        let Ok(sampler) = &server.sampler else { return };
        let Layout::Mysql(layout) = &*sampler.layout else { return };
        let is_needed = server.unrefusable.is_none()
            && (classes.may_refuse_statements() || !self.labels.throttles.is_empty());
        let option_file = classes.config.option_file();
        server.killer.take_if(|killer| !is_needed || killer.option_file.as_deref() != option_file);
        if is_needed && server.killer.is_none() {
            let (tasks, table) = (self.tasks.clone(), self.table.clone());
            match Killer::start(layout.clone(), option_file, tasks, table, self.starts.clone()) {
                Ok(killer) => server.killer = Some(killer),
                Err(error) => {
                    (server.unrefusable, server.retry_in) =
                        (Some(format!("{error:#}")), RETRY_TICKS)
                }
            }
        }
        let pids = self.enforcer.wants_probe.then(|| sampler.backends());
        let thread = server.killer.as_ref().and_then(|killer| killer.judge(pids, cpus));
        self.tasks.announce_starts(thread.is_some());
        if std::mem::replace(&mut server.admin_thread, thread).is_some() && thread.is_none() {
            self.table.beat(Nanos(0));
            self.enforcer.forget(&self.table);
        }
    }

    fn configure(&mut self, classes: &Arc<Classes>, throttles: &[Throttle]) {
        if self
            .configured
            .as_ref()
            .is_some_and(|it| Arc::ptr_eq(&it.0, classes) && it.1 == throttles)
        {
            return;
        }
        self.configured = Some((classes.clone(), throttles.into()));
        if let Err(error) = self.labels.configure(classes, throttles, &self.table) {
            warn!(gate = classes.config.name(), "{error:#}");
        }
    }
}

impl Server {
    fn retry(&mut self, table: &SharedStatements, gate: &str) {
        if let Some(left) = self.retry_in.checked_sub(1) {
            self.retry_in = left;
            return;
        }
        self.retry_in = u32::MAX;
        self.unrefusable = privileges::lacking().ok().and_then(|mut lacking| {
            let needed = lacking.find(|it| ["CAP_SYS_ADMIN", "CAP_KILL"].contains(&it.name))?;
            (self.protocol == Protocol::Postgres)
                .then(|| format!("the daemon lacks {}", needed.name))
        });
        let Err(before) = &self.sampler else { return };
        match Layout::of(self.protocol, self.pid) {
            Ok(layout) => {
                match &layout {
                    Layout::Postgres(layout) => layout.publish(&table.server),
                    Layout::Mysql(layout) => {
                        self.unrefusable = layout.ensure_safe_kills().err().map(|it| it.to_string())
                    }
                }
                self.sampler = Ok(Sampler::new(layout));
            }
            Err(error) => {
                let why = format!("{error:#}");
                if *before != why {
                    info!(gate, "statements cannot be seen: {why}");
                }
                self.sampler = Err(why);
                // One that is starting will be readable in a moment.
                self.retry_in = self.failures.min(RETRY_TICKS);
                self.failures += 1;
            }
        }
    }
}
