//! The thread that watches the host: the database's load each tick, and where it is each second.
//!
//! A restart under systemd makes a new cgroup, and silently detaches the programs from the old one.

use std::{
    collections::HashSet,
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering, mpsc::SyncSender},
    time::Instant,
};

use anyhow::{Result, ensure};
use gate_common::wire::Protocol;
use nix::poll::{PollFd, PollFlags, ppoll};
use tracing::{info, warn};

use super::{classes::Classes, gate::Shared, probe::Probe, tagger::Tagger, throttle::Throttle};
use crate::{
    admission::{Load, TICK},
    kernel::{
        cgroup::Mounts,
        discover::{self, Server},
        hooks::{Hooks, Links},
        privileges::{self, Urgency},
        sched::{LoadMeter, Source},
        trial,
    },
};

const TICKS_PER_LOOK: u32 = 10;

/// What the grant thread is told each tick.
pub struct Reading {
    pub load: Load,
    pub elastic_share: f64,
}

pub struct Watcher {
    shared: Arc<Shared>,
    /// Those that the kernel side has been told of.
    classes: Arc<Classes>,
    hooks: Hooks,
    mounts: Mounts,
    tagger: Tagger,
    throttle: Throttle,
    readings: SyncSender<Reading>,
    attachment: Option<Attachment>,
    cpus: f64,
    /// Troubles that have been logged, each of which would otherwise be logged again and again.
    logged: HashSet<String>,
}

struct Attachment {
    server: Server,
    meter: LoadMeter,
    probe: Probe,
    _links: Links,
}

impl Watcher {
    pub fn new(
        shared: Arc<Shared>,
        hooks: Hooks,
        mounts: Mounts,
        tagger: Tagger,
        throttle: Throttle,
        readings: SyncSender<Reading>,
    ) -> Self {
        Self {
            classes: shared.classes(),
            shared,
            hooks,
            mounts,
            tagger,
            throttle,
            readings,
            attachment: None,
            cpus: 1.0,
            logged: HashSet::new(),
        }
    }

    pub fn attach(&mut self, server: Server) -> Result<()> {
        self.tagger.configure(&self.classes, &self.shared.table, &mut self.hooks)?;
        self.move_to(server)
    }

    pub fn run(mut self) {
        // A scan of every task is too long to run ahead of them.
        let scans = self.shared.sched_source == Source::Schedstat;
        privileges::schedule(if scans { Urgency::Fair } else { Urgency::Ahead });
        for tick in (0..TICKS_PER_LOOK).cycle().skip(1) {
            self.tag_until(Instant::now() + TICK);
            if self.shared.is_stopping() {
                return;
            }
            self.reconfigure();
            let load = self
                .attachment
                .as_mut()
                .map_or(Load::idle(self.cpus), |at| at.meter.read(self.cpus));
            // A grant thread that has not taken the last one is better off without a backlog.
            let _ = self.readings.try_send(Reading { load, elastic_share: self.throttle.share() });
            self.shared.ring();
            let throttled = self.throttle.tick(&self.classes, &load);
            self.log_once(throttled);
            if let Some(at) = &mut self.attachment {
                at.probe.tick(&load, &self.shared, &mut self.hooks);
            }
            if tick == 0 {
                self.look();
            }
        }
    }

    fn reconfigure(&mut self) {
        let before = std::mem::replace(&mut self.classes, self.shared.classes());
        if Arc::ptr_eq(&before, &self.classes) {
            return;
        }
        self.logged.clear();
        let configured = self.tagger.configure(&self.classes, &self.shared.table, &mut self.hooks);
        self.log_once(configured);
        if before.config.protocol() != self.classes.config.protocol()
            && let Some(mut at) = self.attachment.take()
        {
            self.shared.table.set_protocol(self.protocol_of(&at.server));
            at.probe = Probe::start(&at.server, &self.shared, &mut self.hooks);
            self.attachment = Some(at);
        }
    }

    fn tag_until(&mut self, deadline: Instant) {
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if ppoll(
                &mut [PollFd::new(self.tagger.as_fd(), PollFlags::POLLIN)],
                Some(left.into()),
                None,
            ) == Ok(1)
            {
                self.tag();
            }
        }
    }

    fn tag(&mut self) {
        let tagged = self.tagger.follow(&self.classes, &mut self.hooks);
        self.log_once(tagged);
    }

    fn look(&mut self) {
        self.hooks.flush_log();
        self.tag();
        let trouble = self.follow().err().map(|error| format!("{error:#}"));
        let before = std::mem::replace(&mut *self.shared.detached.lock().unwrap(), trouble.clone());
        if let Some(trouble) = trouble.filter(|trouble| Some(trouble) != before.as_ref()) {
            warn!(gate = self.classes.config.name(), "detached: {trouble}");
        }
    }

    fn log_once(&mut self, result: Result<()>) {
        if let Err(error) = result
            && self.logged.insert(format!("{error:#}"))
        {
            warn!(gate = self.classes.config.name(), "{error:#}");
        }
    }

    /// While nothing listens the links are kept, for a server that comes back to its cgroup.
    fn follow(&mut self) -> Result<()> {
        let port = self.shared.port;
        let listeners = discover::listeners(port)?;
        ensure!(!listeners.is_empty(), "nothing listens on port {port}");
        match &self.attachment {
            Some(at) if at.server.is_current(&listeners, &self.mounts) => {
                self.cpus = at.server.cpus(&self.mounts)?;
                Ok(())
            }
            _ => {
                let server = Server::behind(listeners, &self.mounts)?;
                let unchanged = self.attachment.as_ref().is_some_and(|at| at.server == server);
                if unchanged { Ok(()) } else { self.move_to(server) }
            }
        }
    }

    fn protocol_of(&self, server: &Server) -> Protocol {
        let config = &self.classes.config;
        config.protocol().or_else(|| Protocol::of_server(&server.name)).unwrap_or_else(|| {
            warn!(gate = config.name(), "unknown server {:?}, gated as tcp and refused with a reset; set `protocol` to change that", server.name);
            Protocol::Tcp
        })
    }

    fn move_to(&mut self, server: Server) -> Result<()> {
        self.shared.table.set_protocol(self.protocol_of(&server));
        self.cpus = server.cpus(&self.mounts)?;
        self.throttle.protect(server.pid);
        self.shared.refuser.set_server(server.pid);
        // A socket must never meet two sets of hooks.
        self.shared.moved.store(self.attachment.take().is_some(), Ordering::Relaxed);
        self.log_once(trial::try_replays(&server.listeners));
        let links = self.hooks.attach(&server)?;
        if let Some(time_wait) = &self.shared.time_wait {
            time_wait.catch_up(self.shared.port)?;
        }
        let probe = Probe::start(&server, &self.shared, &mut self.hooks);
        self.shared.table.answered();
        let (config, cgroup) = (&self.classes.config, &server.task_cgroup);
        let meter =
            LoadMeter::new(self.shared.sched_source, cgroup.clone(), self.shared.table.clone())?;
        info!(gate = config.name(), port = config.port(), protocol = self.shared.table.protocol().facts().name, pid = server.pid, cgroup = ?cgroup.dir, cpus = self.cpus, "attached");
        self.attachment = Some(Attachment { server, meter, probe, _links: links });
        Ok(())
    }
}
