//! Starts and stops one gate, and holds what its threads share.

use std::{
    os::unix::net::UnixDatagram,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use anyhow::Result;
use nix::sys::eventfd::{EfdFlags, EventFd};
use tracing::{info, warn};

use super::{
    classes::Classes,
    grant::Granter,
    refuser::{Certificate, Refuser, RefuserHandle},
    report::Report,
    site::{self, Site},
    tagger::Tagger,
    throttle::{Caps, Throttle},
    watch::Watcher,
};
use crate::{
    config::GateConfig,
    kernel::{
        cgroup::Mounts,
        hooks::{self, Hooks, Links},
        netns::Namespace,
        privileges::{self, Urgency},
        replay::Replayer,
        sched::Source,
        table::SharedTable,
        time_wait::TimeWait,
    },
};

/// What a gate's threads share. The grant thread never waits for any of these locks.
pub struct Shared {
    pub port: u16,
    /// Replaced whole when the config changes.
    pub classes: Mutex<Arc<Classes>>,
    pub refuser: RefuserHandle,
    pub table: SharedTable,
    pub time_wait: Option<TimeWait>,
    pub sched_source: Source,
    /// The grant thread's view, as of its last turn.
    pub report: Mutex<Report>,
    /// Why the gate is not attached, if it is not.
    pub detached: Mutex<Option<String>>,
    /// Why replies under TLS cannot be read, if they cannot.
    pub tls_unreadable: Mutex<Option<String>>,
    /// Set when the hooks have moved, and cleared by the grant thread.
    pub moved: AtomicBool,
    /// Wakes the grant thread.
    pub bell: EventFd,
    stopping: AtomicBool,
}

impl Shared {
    pub fn classes(&self) -> Arc<Classes> {
        self.classes.lock().unwrap().clone()
    }

    pub fn name(&self) -> String {
        self.classes().config.name().into()
    }

    /// The grant thread follows at once, and the watch thread within a tick.
    pub fn configure(&self, config: GateConfig, certificate: Certificate) {
        self.refuser.configure(config.name(), certificate);
        let next = Arc::new(self.classes().succeeded_by(config));
        *self.classes.lock().unwrap() = next;
        self.ring();
    }

    pub fn is_attached(&self) -> bool {
        self.detached.lock().unwrap().is_none()
    }

    pub fn ring(&self) {
        // It fails only when rung so often that the thread is sure to wake.
        let _ = self.bell.write(1);
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.ring();
        self.refuser.stop();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }
}

/// A gate at work. Dropping it lets its waiters in, and detaches it.
pub struct Running {
    pub shared: Arc<Shared>,
    pub namespace: Namespace,
    threads: Vec<JoinHandle<()>>,
    _links: [Links; 2],
    /// The port's lock within a container.
    _lock: Option<UnixDatagram>,
}

impl Running {
    pub fn start(
        config: GateConfig,
        certificate: Certificate,
        site: Site,
        mounts: &Mounts,
        sched_source: Option<Source>,
        caps: &Arc<Mutex<Caps>>,
    ) -> Result<Self> {
        let (Site { namespace, server }, port) = (site, config.port());
        namespace.enter(|| {
            privileges::schedule(Urgency::Ahead);
            let _lock = (!namespace.is_own()).then(|| site::lock(port)).transpose()?;
            let (mut hooks, maps) = Hooks::load(port)?;
            let (sched_source, tracing) = measure_scheduler(&mut hooks, sched_source)?;
            let cpus = server.cpus(mounts)?;
            let shared = Arc::new(Shared {
                port,
                refuser: RefuserHandle::new(config.name(), certificate),
                classes: Arc::new(Classes::new(config)).into(),
                table: maps.table,
                time_wait: maps.time_wait,
                sched_source,
                report: Mutex::default(),
                detached: Mutex::default(),
                tls_unreadable: Mutex::default(),
                moved: AtomicBool::default(),
                bell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
                stopping: AtomicBool::default(),
            });

            let refuser = Refuser::bind(
                shared.refuser.clone(),
                port,
                shared.table.clone(),
                shared.time_wait.clone(),
                maps.handshakes,
                cpus,
            )?;
            let _links = [tracing, hooks.steer_to(refuser.listeners())?];
            let (readings, inbox) = mpsc::sync_channel(1);
            let granter = Granter::new(shared.clone(), maps.events, Replayer::open()?, inbox, cpus);
            let tagger = Tagger::new(maps.classes, mounts.root())?;
            let throttle = Throttle::new(port, mounts.clone(), shared.table.clone(), caps.clone());
            let mut watcher =
                Watcher::new(shared.clone(), hooks, mounts.clone(), tagger, throttle, readings);

            let mut running = Self {
                shared,
                namespace: Namespace::current()?,
                threads: Vec::new(),
                _links,
                _lock,
            };
            running.spawn("grant", move || granter.run())?;
            running.spawn("refuser", move || refuser.run())?;
            watcher.attach(server)?;
            running.spawn("watch", move || watcher.run())?;
            hooks::give_memory_back();
            Ok(running)
        })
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
