//! Starts and stops one gate's threads.

use std::{
    os::unix::net::UnixDatagram,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use anyhow::Result;
use tracing::{info, warn};

use super::{
    act::{
        headroom::HeadroomKeeper,
        quotas::{Caps, Elastic},
        refuser::{Certificate, Refuser, RefuserHandle},
        tagger::Tagger,
        weigher::Weigher,
    },
    grant::{Granter, Peers},
    mailbox::Mailbox,
    sense::{
        site::{self, Site},
        snapshot,
        survey::Surveyor,
    },
    state::GateState,
    statements::Statements,
    watch::{Parts, Watcher},
};
use crate::{
    config::GateConfig,
    kernel::{
        callers::Callers,
        cgroup::Mounts,
        dispatch::Dispatch,
        hooks::{Hooks, Links},
        netns::Namespace,
        privileges::{self, Urgency},
        replay::Replayer,
        sched::Source,
        weight::Ledger,
    },
    snapshot::GateSnapshot,
};

/// What all of a daemon's gates start from.
pub struct Host {
    pub mounts: Mounts,
    /// None to choose the best.
    pub sched_source: Option<Source>,
    pub control_socket: PathBuf,
    pub caps: Arc<Mutex<Caps>>,
    pub dispatch: Arc<Mutex<Dispatch>>,
}

/// A gate at work. Dropping it lets its waiters in, puts weights back, and detaches it.
pub struct Running {
    pub state: Arc<GateState>,
    pub namespace: Namespace,
    pub callers: Callers,
    refuser: RefuserHandle,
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
        host: &Host,
    ) -> Result<Self> {
        let (Site { namespace, server }, port, mounts) = (site, config.port(), &host.mounts);
        namespace.enter(|| {
            privileges::schedule(Urgency::Ahead);
            let _lock = if namespace.is_own() { None } else { site::lock(port)? };
            let (mut hooks, maps) = Hooks::load(port)?;
            let (sched_source, tracing) = measure_scheduler(&mut hooks, host.sched_source)?;
            let (cpus, table) = (server.cpus(mounts)?, maps.table);
            let handle = RefuserHandle::new(config.name(), certificate);
            let state = Arc::new(GateState::new(config, table.clone(), sched_source)?);

            let time_wait = maps.time_wait.clone();
            let refuser = Refuser::bind(
                handle.clone(),
                port,
                table.clone(),
                time_wait,
                maps.handshakes,
                cpus,
            )?;
            let _links = [tracing, hooks.steer_to(refuser.listeners())?];
            let ledger = Ledger::create(&host.control_socket, port)?;
            let (weigher, weigher_handle) = Weigher::new(state.clone(), maps.reweighs, ledger)?;
            let readings = Mailbox::default();
            let peers = Peers {
                readings: readings.clone(),
                refuser: handle.clone(),
                weigher: weigher_handle,
            };
            let surveyor = Surveyor { state: state.clone(), surveys: Mailbox::default() };
            let headroom = HeadroomKeeper::new(maps.turnover, surveyor.surveys.clone());
            let granter =
                Granter::new(state.clone(), peers, maps.events, headroom, Replayer::open()?, cpus);
            let parts = Parts {
                hooks,
                dispatch: host.dispatch.clone(),
                refuser: handle.clone(),
                mounts: mounts.clone(),
                tagger: Tagger::new(maps.classes, mounts.root())?,
                elastic: Elastic::new(port, mounts.clone(), table.clone(), host.caps.clone()),
                statements: Statements::new(maps.statements, table, maps.starts),
                time_wait: maps.time_wait,
                readings,
            };
            let mut watcher = Watcher::new(state.clone(), parts);

            let (namespace, threads) = (Namespace::current()?, Vec::new());
            let mut running = Self {
                state,
                namespace,
                callers: maps.callers,
                refuser: handle,
                threads,
                _links,
                _lock,
            };
            running.spawn("grant", move || granter.run())?;
            running.spawn("refuser", move || refuser.run())?;
            running.spawn("weigher", move || weigher.run())?;
            watcher.attach(server)?;
            running.spawn("watch", move || watcher.run())?;
            running.spawn("survey", move || surveyor.run())?;
            Ok(running)
        })
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.threads.push(thread::Builder::new().name(name.into()).spawn(work)?);
        Ok(())
    }

    pub fn configure(&self, config: GateConfig, certificate: Certificate) {
        self.refuser.configure(config.name(), certificate);
        self.state.configure(config);
    }

    pub fn snapshot(&self) -> GateSnapshot {
        snapshot::of(&self.state, &self.refuser)
    }

    /// Tells its threads to end, and does not wait for them.
    pub fn stop(&self) {
        self.state.stop();
        self.refuser.stop();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn measure_scheduler(hooks: &mut Hooks, wanted: Option<Source>) -> Result<(Source, Links)> {
    if wanted != Some(Source::Schedstat) {
        match hooks.load_tracing().and_then(|()| hooks.trace_signals()) {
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
