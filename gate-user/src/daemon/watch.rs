//! The thread that watches the database: its load each tick, and where it is each second.
//!
//! A restart under systemd makes a new cgroup, and silently detaches the programs from the old one.

use std::{
    sync::{Arc, mpsc::SyncSender},
    thread,
};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::gate::Shared;
use crate::{
    admission::{Load, TICK},
    kernel::{
        cgroup::Mounts,
        discover::{self, Server},
        load::{Hooks, Links},
        privileges::{self, Urgency},
        sched::Meter,
    },
};

const TICKS_PER_LOOK: u32 = 10;

pub struct Watcher {
    shared: Arc<Shared>,
    hooks: Hooks,
    mounts: Mounts,
    loads: SyncSender<Load>,
    attachment: Option<Attachment>,
    cpus: f64,
}

struct Attachment {
    server: Server,
    meter: Meter,
    _links: [Links; 2],
}

impl Watcher {
    pub fn attach(
        shared: Arc<Shared>,
        hooks: Hooks,
        mounts: Mounts,
        server: Server,
        loads: SyncSender<Load>,
    ) -> Result<Self> {
        let mut watcher = Self { shared, hooks, mounts, loads, attachment: None, cpus: 1.0 };
        watcher.move_to(server)?;
        Ok(watcher)
    }

    pub fn run(mut self) {
        privileges::run(Urgency::Fair);
        for tick in (0..TICKS_PER_LOOK).cycle().skip(1) {
            thread::sleep(TICK);
            if self.shared.is_stopping() {
                return;
            }
            let load = self
                .attachment
                .as_mut()
                .map_or(Load::idle(self.cpus), |at| at.meter.read(self.cpus));
            // A grant thread that has not taken the last one is better off without a backlog.
            let _ = self.loads.try_send(load);
            self.shared.ring();
            if tick == 0 {
                self.hooks.flush_log();
                let trouble = self.follow().err().map(|error| format!("{error:#}"));
                let before =
                    std::mem::replace(&mut *self.shared.detached.lock().unwrap(), trouble.clone());
                if let Some(trouble) = trouble.filter(|trouble| Some(trouble) != before.as_ref()) {
                    warn!(gate = self.shared.config.name(), "detached: {trouble}");
                }
            }
        }
    }

    /// While nothing listens the links are kept, for a server that comes back to its cgroup.
    fn follow(&mut self) -> Result<()> {
        let port = self.shared.config.port();
        let listeners = discover::listeners(port)?;
        ensure!(!listeners.is_empty(), "nothing listens on port {port}");
        match &self.attachment {
            Some(at) if at.server.is_current(&listeners, &self.mounts) => {
                self.cpus = at.server.cpus(&self.mounts)?;
                Ok(())
            }
            _ => self.move_to(Server::behind(listeners, &self.mounts)?),
        }
    }

    fn move_to(&mut self, server: Server) -> Result<()> {
        self.cpus = server.cpus(&self.mounts)?;
        // A socket must never meet two sets of hooks.
        self.attachment = None;
        let links = self.hooks.attach(&server)?;
        let links = [links, self.probe_tls(&server)];
        self.shared.table.answered();
        let (config, cgroup) = (&self.shared.config, server.task_cgroup.clone());
        info!(gate = config.name(), port = config.port(), pid = server.pid, cgroup = ?cgroup.dir, cpus = self.cpus, "attached");
        let meter = Meter::new(self.shared.sched_source, cgroup, self.shared.table.clone());
        self.attachment = Some(Attachment { server, meter, _links: links });
        Ok(())
    }

    /// Without the probe the gate still works, but never parks a request under TLS.
    fn probe_tls(&mut self, server: &Server) -> Links {
        let probe = server.libssl().and_then(|library| {
            self.hooks
                .probe_tls(&library)
                .context("the server's libssl cannot be probed, which takes CAP_SYS_ADMIN")
        });
        let trouble = probe.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(trouble) = &trouble {
            info!(
                gate = self.shared.config.name(),
                "requests under TLS will not be parked: {trouble}"
            );
        }
        *self.shared.tls_unreadable.lock().unwrap() = trouble;
        probe.unwrap_or_default()
    }
}
