//! Starts and stops one gate, and holds what its threads share.

use std::{
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, ensure};
use gate_common::origin::CLASSES;
use nix::sys::eventfd::{EfdFlags, EventFd};
use tracing::{info, warn};

use super::{
    classes::Classes,
    grant::Granter,
    refuser::{Refuser, Tls},
    report::Report,
    tagger::Tagger,
    throttle::{Limits, Throttle},
    watch::Watcher,
};
use crate::{
    config::GateConfig,
    kernel::{
        cgroup::Mounts,
        discover::{self, Server},
        load::{Hooks, Links},
        replay::Replayer,
        sched::Source,
        table::SharedTable,
    },
};

/// What a gate's threads share. The grant thread never waits for any of these locks.
pub struct Shared {
    pub classes: Classes,
    pub table: SharedTable,
    pub sched_source: Source,
    /// The grant thread's view, as of its last turn.
    pub report: Mutex<Report>,
    /// Why the gate is not attached, if it is not.
    pub detached: Mutex<Option<String>>,
    /// Why replies under TLS cannot be read, if they cannot.
    pub tls_unreadable: Mutex<Option<String>>,
    pub shed: [AtomicU64; CLASSES],
    /// Those of the shed that got a reset in place of a message.
    pub resets: AtomicU64,
    pub cancels_forwarded: AtomicU64,
    /// Wakes the grant thread.
    pub bell: EventFd,
    stopping: AtomicBool,
    pub stopped: tokio::sync::Notify,
}

impl Shared {
    pub fn config(&self) -> &GateConfig {
        &self.classes.config
    }

    pub fn ring(&self) {
        // It fails only when rung so often that the thread is sure to wake.
        let _ = self.bell.write(1);
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.ring();
        self.stopped.notify_one();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }
}

/// A port that has a server, and no other gate.
pub struct Claim {
    config: GateConfig,
    mounts: Mounts,
    server: Server,
    /// An abstract socket belongs to a network namespace, as a port does, and goes with the daemon.
    _lock: UnixDatagram,
}

impl Claim {
    pub fn protect(&self, limits: &mut Limits) {
        limits.protect(self.server.pid, &self.mounts);
    }

    pub fn new(config: &GateConfig) -> Result<Self> {
        let port = config.port();
        let lock =
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("dbweir/{port}"))?)
                .ok()
                .with_context(|| {
                    format!("another dbweir already gates port {port}; stop that one first")
                })?;
        let listeners = discover::listeners(port)?;
        ensure!(
            !listeners.is_empty(),
            "nothing listens on TCP port {port}; start the database first, or check the port with `ss -ltn`"
        );
        let mounts = Mounts::find()?;
        Ok(Self {
            config: config.clone(),
            server: Server::behind(listeners, &mounts)?,
            mounts,
            _lock: lock,
        })
    }
}

/// A gate at work. Dropping it lets its waiters in, and detaches it.
pub struct Running {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    _links: [Links; 2],
    _claim: Claim,
}

impl Running {
    pub fn start(
        claim: Claim,
        sched_source: Option<Source>,
        limits: Arc<Mutex<Limits>>,
    ) -> Result<Self> {
        let (config, server) = (claim.config.clone(), claim.server.clone());
        let (mut hooks, maps) = Hooks::load(config.port())?;
        let (sched_source, tracing) = measure_scheduler(&mut hooks, sched_source)?;
        let cpus = server.cpus(&claim.mounts)?;
        let shared = Arc::new(Shared {
            classes: Classes::new(config),
            table: maps.table,
            sched_source,
            report: Mutex::default(),
            detached: Mutex::default(),
            tls_unreadable: Mutex::default(),
            shed: Default::default(),
            resets: AtomicU64::default(),
            cancels_forwarded: AtomicU64::default(),
            bell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
            stopping: AtomicBool::default(),
            stopped: tokio::sync::Notify::new(),
        });

        let refuser =
            Refuser::bind(shared.clone(), maps.handshakes, Tls::new(shared.config(), cpus)?)?;
        let steering = hooks.steer_to(refuser.listeners())?;
        let (readings, inbox) = mpsc::sync_channel(1);
        let granter = Granter::new(shared.clone(), maps.events, Replayer::open()?, inbox, cpus);

        let mut running = Self {
            shared: shared.clone(),
            threads: Vec::new(),
            _links: [tracing, steering],
            _claim: claim,
        };
        running.spawn("grant", move || granter.run())?;
        running.spawn("refuser", move || refuser.run())?;
        let mounts = running._claim.mounts.clone();
        let tagger = Tagger::new(maps.classes, mounts.root())?;
        let throttle =
            Throttle::new(shared.config().port(), mounts.clone(), shared.table.clone(), limits);
        let mut watcher = Watcher::new(shared, hooks, mounts, tagger, throttle, readings);
        watcher.attach(server)?;
        running.spawn("watch", move || watcher.run())?;
        Ok(running)
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.threads.push(thread::Builder::new().name(name.into()).spawn(work)?);
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shared.stop();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn measure_scheduler(hooks: &mut Hooks, wanted: Option<Source>) -> Result<(Source, Links)> {
    if wanted != Some(Source::Schedstat) {
        match hooks.trace_scheduler() {
            Ok(links) => return Ok((Source::Tracepoints, links)),
            Err(error) if wanted.is_some() => {
                return Err(
                    error.context("cannot trace the scheduler; use --sched-source schedstat")
                );
            }
            Err(error) => warn!("cannot trace the scheduler: {error:#}"),
        }
    }
    info!("reading scheduler latency from schedstat");
    Ok((Source::Schedstat, Links::default()))
}
