//! The thread that watches the host: the database's load each tick, and where it is each second.
//!
//! A restart under systemd makes a new cgroup, and silently detaches the programs from the old one.

use std::{
    collections::HashSet,
    os::fd::AsFd,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use gate_common::wire::Protocol;
use tracing::{info, warn};

use super::{
    act::{probe::Probe, quotas::Elastic, refuser::RefuserHandle, tagger::Tagger},
    classes::Classes,
    commands::Commands,
    mailbox::Mailbox,
    sense::{
        census::{Census, Roster},
        counters::Reading,
        disk::DiskMeter,
    },
    state::GateState,
    statements::Statements,
};
use crate::{
    activity::State,
    admission::{Contenders, Load, TICK},
    kernel::{
        cgroup::{Cgroup, Mounts},
        clock::Now,
        discover::{self, Server},
        dispatch::Dispatch,
        hooks::{Hooks, Links},
        privileges::{self, Urgency},
        sched::{LoadMeter, Source, Subject},
        task::SEES_HOST_PIDS,
        time_wait::TimeWait,
        trial,
        wake::wait_to_read,
    },
    servers::{self, Kind},
};

const TICKS_PER_LOOK: u32 = 10;
/// To raise a nice value again, to open another user's autogroup, and to set that often enough.
const NEEDED_TO_YIELD: [&str; 3] = ["CAP_SYS_NICE", "CAP_DAC_OVERRIDE", "CAP_SYS_ADMIN"];

/// What the watch thread works with.
pub struct Parts {
    pub hooks: Hooks,
    pub dispatch: Arc<Mutex<Dispatch>>,
    pub refuser: RefuserHandle,
    pub mounts: Mounts,
    pub tagger: Tagger,
    pub elastic: Elastic,
    pub statements: Statements,
    pub time_wait: Option<TimeWait>,
    pub readings: Mailbox<(Reading, Roster)>,
}

pub struct Watcher {
    state: Arc<GateState>,
    parts: Parts,
    /// Those that the kernel side has been told of.
    classes: Arc<Classes>,
    attachment: Option<Attachment>,
    /// The cgroup whose tasks the scheduler hooks follow, and those hooks.
    tracing: Option<(Cgroup, Links)>,
    census: Census,
    disk: DiskMeter,
    cpus: f64,
    hooks_moved: bool,
    /// Troubles that have been logged, each of which would otherwise be logged again and again.
    logged: HashSet<String>,
}

struct Attachment {
    server: Server,
    meter: LoadMeter,
    probe: Probe,
    /// Of Redis, and the link by which they are followed; or why they cannot be.
    commands: Option<Result<(Commands, Links)>>,
    may_yield: bool,
    cancels_work: bool,
    is_one_group: bool,
    _links: Links,
}

impl Watcher {
    pub fn new(state: Arc<GateState>, parts: Parts) -> Self {
        Self {
            classes: state.classes(),
            state,
            parts,
            attachment: None,
            tracing: None,
            census: Census::default(),
            disk: DiskMeter::default(),
            cpus: 1.0,
            hooks_moved: false,
            logged: HashSet::new(),
        }
    }

    pub fn attach(&mut self, server: Server) -> Result<()> {
        self.parts.tagger.configure(&self.classes, &self.state.table, &mut self.parts.hooks)?;
        self.move_to(server)
    }

    pub fn run(mut self) {
        // A scan of every task is too long to run ahead of them.
        let scans = self.state.sched_source == Source::Schedstat;
        privileges::schedule(if scans { Urgency::Fair } else { Urgency::Ahead });
        for tick in (0..TICKS_PER_LOOK).cycle().skip(1) {
            self.tag_until(Instant::now() + TICK);
            if self.state.is_stopping() {
                return;
            }
            self.reconfigure();
            let load = self.report();
            let capped = self.parts.elastic.tick(&self.classes, &load);
            self.log_once(capped);
            self.parts.statements.settle_probe(&mut self.parts.hooks, &self.classes, load.cpus);
            if let Some(at) = &mut self.attachment {
                at.probe.tick(&load, &self.state, &mut self.parts.hooks);
            }
            if tick == 0 {
                self.look();
            }
        }
    }

    /// Tells the grant thread how the database's tasks have fared.
    fn report(&mut self) -> Load {
        let (table, now) = (&self.state.table, Now::read().stamp);
        let server = self.attachment.as_ref().map_or(0, |at| at.server.pid as u32);
        let mut roster = self.census.take(table, &self.classes, server, now);
        let (mut load, mut contenders) = (Load::idle(self.cpus), Contenders::default());
        let neighbours = self.census.neighbours(table);
        if let Some(at) = &mut self.attachment {
            load = at.meter.read(self.cpus, roster.waits_under_way(now), now);
            roster.hurried = self.parts.statements.admin_thread().filter(|_| at.may_yield);
            // Telling tasks apart takes reads of `/proc`, which a calm database is spared.
            if at.may_yield && (load.is_full() || table.is_yielding()) {
                let neighbours = if at.is_one_group { Duration::ZERO } else { neighbours };
                contenders = roster.contenders(load.elapsed, neighbours);
            }
        }
        let disk = self.disk.read(table, &roster, &load, now);
        let throttles = self.state.throttles.lock().unwrap().clone();
        let mut activity = self.parts.statements.tick(&roster, &load, &disk, &throttles, now);
        match self.attachment.as_mut().and_then(|at| at.commands.as_mut()) {
            Some(Ok((commands, _))) => activity = commands.tick(table, &load, now),
            Some(Err(error)) => activity.unreadable = Some(format!("{error:#}")),
            None => {}
        }
        self.state.statements.lock().unwrap().record(&activity);
        self.state.inbox.lock().unwrap().record(&load, &disk, &activity);
        let sleepers = activity.samples.iter().filter(|it| it.state == State::Waiting).count();
        self.state.sleepers.store(sleepers, Relaxed);
        let reading = Reading {
            load,
            disk: disk.for_newcomers,
            contenders,
            blocked: roster.blocked(),
            elastic_share: self.parts.elastic.share(),
            cancels_work: self.attachment.as_ref().is_none_or(|at| at.cancels_work),
            // The hook that rejects sees a client's address, and not its cgroup.
            spared: (self.classes.cgroups().next().is_none())
                .then(|| self.parts.refuser.replicas().all()),
            hooks_moved: self.hooks_moved,
        };
        self.hooks_moved &= !self.parts.readings.offer((reading, roster));
        self.state.grant_thread.wake();
        load
    }

    fn sees_tasks(&self) -> bool {
        self.state.sched_source == Source::Tracepoints && *SEES_HOST_PIDS
    }

    /// False, and says why, if weights could not be lowered, or not put back.
    fn may_yield(&self, kind: &Kind, server: u32) -> Result<bool> {
        let trouble = match privileges::first_lacking(&NEEDED_TO_YIELD)? {
            _ if kind.role.is_none() => return Ok(false),
            _ if !self.sees_tasks() => Some("the scheduler is not traced from the host".into()),
            Some(name) => Some(format!("the daemon lacks {name}")),
            None => (kind.shares_tasks)(server).map(String::from),
        };
        if let Some(why) = &trouble {
            info!(gate = self.state.name(), "statements cannot yield: {why}");
        }
        self.state.cannot_yield.lock().unwrap().clone_from(&trouble);
        Ok(trouble.is_none())
    }

    fn follow_commands(&mut self, thread: u32) -> Result<(Commands, Links)> {
        ensure!(self.sees_tasks(), "the scheduler is not traced from the host");
        Ok((Commands::new(&self.state.table, thread), self.parts.hooks.trace_reads()?))
    }

    fn reconfigure(&mut self) {
        let before = std::mem::replace(&mut self.classes, self.state.classes());
        if Arc::ptr_eq(&before, &self.classes) {
            return;
        }
        self.logged.clear();
        let configured =
            self.parts.tagger.configure(&self.classes, &self.state.table, &mut self.parts.hooks);
        self.log_once(configured);
        if before.config.protocol() != self.classes.config.protocol()
            && let Some(server) = self.attachment.as_ref().map(|at| at.server.clone())
        {
            let moved = self.move_to(server);
            self.log_once(moved);
        }
    }

    fn tag_until(&mut self, deadline: Instant) {
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if wait_to_read([self.parts.tagger.as_fd()], left) == [true] {
                self.tag();
            }
        }
    }

    fn tag(&mut self) {
        let tagged = self.parts.tagger.follow(&self.classes, &mut self.parts.hooks);
        self.log_once(tagged);
    }

    fn look(&mut self) {
        self.parts.hooks.flush_log();
        self.tag();
        let trouble = self.follow().err().map(|error| format!("{error:#}"));
        let before = std::mem::replace(&mut *self.state.detached.lock().unwrap(), trouble.clone());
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
        let port = self.state.port;
        let listeners = discover::listeners(port)?;
        ensure!(!listeners.is_empty(), "nothing listens on port {port}");
        match &mut self.attachment {
            Some(at) if at.server.is_current(&listeners, &self.parts.mounts) => {
                self.cpus = at.server.cpus(&self.parts.mounts)?;
                at.is_one_group = at.server.is_one_group(&self.parts.mounts);
                Ok(())
            }
            _ => {
                let server = Server::behind(listeners, &self.parts.mounts)?;
                let unchanged = self.attachment.as_ref().is_some_and(|at| at.server == server);
                if unchanged { Ok(()) } else { self.move_to(server) }
            }
        }
    }

    fn protocol_of(&self, server: &Server) -> Protocol {
        let config = &self.classes.config;
        config.protocol().or_else(|| servers::detect(&server.name)).unwrap_or_else(|| {
            warn!(gate = config.name(), "unknown server {:?}, gated as tcp and refused with a reset; set `protocol` to change that", server.name);
            Protocol::Tcp
        })
    }

    fn trace(&mut self, cgroup: &Cgroup) -> Result<()> {
        self.tracing.take_if(|(traced, _)| traced != cgroup);
        if self.tracing.is_none() && self.state.sched_source == Source::Tracepoints {
            let links =
                self.parts.dispatch.lock().unwrap().follow(&mut self.parts.hooks, cgroup)?;
            self.tracing = Some((cgroup.clone(), links));
        }
        Ok(())
    }

    fn move_to(&mut self, server: Server) -> Result<()> {
        let (protocol, pid) = (self.protocol_of(&server), server.pid as u32);
        self.state.table.set_protocol(protocol);
        self.cpus = server.cpus(&self.parts.mounts)?;
        self.parts.elastic.protect(server.pid);
        self.parts.refuser.set_server(server.pid);
        // A socket must never meet two sets of hooks.
        self.hooks_moved |= self.attachment.take().is_some();
        self.log_once(trial::try_replays(&server.listeners));
        let links = self.parts.hooks.attach(&server)?;
        self.trace(&server.task_cgroup)?;
        if let Some(time_wait) = &self.parts.time_wait {
            time_wait.catch_up(self.state.port)?;
        }
        let probe = Probe::start(&server, &self.state, &mut self.parts.hooks);
        self.parts.statements.follow(protocol, pid, self.sees_tasks(), self.classes.config.name());
        let commands = (protocol == Protocol::Redis).then(|| self.follow_commands(pid));
        self.disk.follow((protocol == Protocol::Postgres).then_some(pid));
        self.state.table.answered();
        *self.state.new_server.lock().unwrap() = Some(server.clone());
        self.state.survey_thread.wake();
        let (config, cgroup) = (&self.classes.config, &server.task_cgroup);
        let kind = Kind::of(protocol);
        let subject = if kind.single_threaded {
            Subject::Thread(pid)
        } else {
            Subject::Cgroup(cgroup.clone())
        };
        let meter = LoadMeter::new(self.state.sched_source, subject, self.state.table.clone())?;
        info!(
            gate = config.name(),
            port = config.port(),
            protocol = protocol.facts().name,
            pid,
            cgroup = ?cgroup.dir,
            cpus = self.cpus,
            "attached"
        );
        let (may_yield, is_one_group) =
            (self.may_yield(kind, pid)?, server.is_one_group(&self.parts.mounts));
        let cancels_work = !kind.cancels_by_signal
            || (self.sees_tasks() && privileges::first_lacking(&["CAP_KILL"])?.is_none());
        if !cancels_work {
            info!(
                gate = config.name(),
                "no request is parked: a cancel would miss it, without tracepoints and CAP_KILL"
            );
        }
        self.attachment = Some(Attachment {
            server,
            meter,
            probe,
            commands,
            may_yield,
            cancels_work,
            is_one_group,
            _links: links,
        });
        self.parts.hooks.give_memory_back();
        Ok(())
    }
}
