//! The set of gates: starts each when its database is there, and changes them while they run.

mod history;
mod recorder;
mod throttle_list;
mod throttling;

use std::{
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use self::{history::History, recorder::Recorder, throttle_list::ThrottleList};
use super::{
    act::{quotas::Caps, refuser::Certificate},
    gate::{Host, Running},
    overrides::Overrides,
    sense::{
        crowd,
        site::{self, Site},
    },
};
use crate::{
    config::{Change, Config, GateConfig},
    explain::{self, Entry},
    kernel::{cgroup::Mounts, clock::Now, quota::Quotas, sched::Source},
    snapshot::{Crowd, GateSnapshot, Override, Snapshot},
};

/// Loading the programs takes a CPU for a moment, so a gate that failed to start waits this long.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct Supervisor {
    /// None if the daemon was started with a port alone.
    file: Option<PathBuf>,
    started_at: SystemTime,
    overrides: Overrides,
    throttles: ThrottleList,
    history: History,
    // Fields drop in order: the quotas are restored once no gate can set them.
    gates: Vec<Supervised>,
    host: Host,
}

/// A configured gate, running or not.
pub struct Supervised {
    /// As the file has it.
    configured: GateConfig,
    /// With what `dbweir set` has changed.
    config: GateConfig,
    certificate: Certificate,
    /// Or why it is not.
    running: Result<Running, String>,
    next_try: Instant,
    recorder: Recorder,
    _lock: Option<UnixDatagram>,
}

impl Supervised {
    pub fn new(config: &GateConfig) -> Result<Self> {
        let (_lock, certificate) = (site::lock(config.port())?, Certificate::load(config)?);
        Ok(Self {
            configured: config.clone(),
            config: config.clone(),
            certificate,
            running: Err(String::new()),
            next_try: Instant::now(),
            recorder: Recorder::new(),
            _lock,
        })
    }

    fn configure(&mut self, config: GateConfig, certificate: Certificate) {
        if let Ok(running) = &self.running {
            running.configure(config.clone(), certificate.clone());
        }
        (self.config, self.certificate) = (config, certificate);
    }

    fn overrides(&self) -> impl Iterator<Item = Override> {
        self.configured.changes_to(&self.config).map(|Change { key, old, new }| Override {
            port: self.config.port(),
            key: key.into(),
            value: new,
            configured: old,
        })
    }

    fn wait(&mut self, reason: String) {
        if self.running.as_ref().err() != Some(&reason) {
            warn!(gate = self.config.name(), "detached: {reason}");
        }
        self.running = Err(reason);
    }

    fn snapshot(&self) -> GateSnapshot {
        match &self.running {
            Ok(running) => running.snapshot(),
            Err(reason) => GateSnapshot::detached(&self.config, reason),
        }
    }
}

fn nobody_listens(port: u16) -> String {
    format!(
        "nothing listens on TCP port {port}; start the database, or check the port with `ss -ltn`"
    )
}

impl Supervisor {
    /// With a file, a database may start later. With a port alone, it is more likely a mistake.
    pub fn start(
        mut gates: Vec<Supervised>,
        file: Option<PathBuf>,
        sched_source: Option<Source>,
        quotas: Quotas,
        control_socket: &Path,
    ) -> Result<Self> {
        let caps = Arc::new(Mutex::new(Caps::new(quotas)));
        let overrides = Overrides::of(control_socket);
        overrides.apply(gates.iter_mut().map(|supervised| &mut supervised.config));
        let host = Host {
            mounts: Mounts::find()?,
            sched_source,
            control_socket: control_socket.into(),
            caps,
            dispatch: Default::default(),
        };
        let mut supervisor = Self {
            file,
            started_at: SystemTime::now(),
            overrides,
            throttles: ThrottleList::of(control_socket),
            history: History::of(control_socket),
            gates,
            host,
        };
        let sites: Vec<_> =
            supervisor.gates.iter().map(|supervised| supervisor.find(supervised)).collect();
        for (index, site) in sites.into_iter().enumerate() {
            let port = supervisor.gates[index].config.port();
            match site.and_then(|site| site.with_context(|| nobody_listens(port))) {
                Ok(site) => supervisor.launch(index, site)?,
                Err(error) if supervisor.file.is_some() => {
                    supervisor.gates[index].wait(format!("{error:#}"))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(supervisor)
    }

    /// A database is protected from quotas before any gate can set one.
    fn find(&self, supervised: &Supervised) -> Result<Option<Site>> {
        let site = Site::find(supervised.config.port(), &self.host.mounts)?;
        Ok(site.inspect(|site| {
            self.host.caps.lock().unwrap().protect(site.server.pid, &self.host.mounts)
        }))
    }

    fn launch(&mut self, index: usize, site: Site) -> Result<()> {
        let supervised = &mut self.gates[index];
        (supervised.running, supervised.next_try) =
            (Err(String::new()), Instant::now() + RETRY_AFTER);
        let (config, certificate) = (supervised.config.clone(), supervised.certificate.clone());
        supervised.running = Ok(Running::start(config, certificate, site, &self.host)?);
        supervised.next_try = Instant::now();
        self.publish_throttles();
        Ok(())
    }

    /// Starts the gates whose databases have appeared, or have moved to another namespace. Within
    /// one namespace, a gate follows its database by itself.
    pub fn follow(&mut self) {
        for index in 0..self.gates.len() {
            let supervised = &self.gates[index];
            let found = match &supervised.running {
                _ if Instant::now() < supervised.next_try => continue,
                // A database that has been on the host is not looked for in containers.
                Ok(running) if running.namespace.is_own() => continue,
                Ok(running) if running.state.is_attached() => {
                    Site::at_home(supervised.config.port(), &self.host.mounts)
                }
                _ => self.find(supervised),
            };
            let result = match (found, &supervised.running) {
                (Ok(Some(site)), Ok(running)) if site.namespace == running.namespace => continue,
                (Ok(Some(site)), _) => self.launch(index, site),
                (_, Ok(_)) => continue,
                (Ok(None), _) => Err(anyhow::anyhow!(nobody_listens(supervised.config.port()))),
                (Err(error), _) => Err(error),
            };
            if let Err(error) = result {
                self.gates[index].wait(format!("{error:#}"));
            }
        }
    }

    /// Applies the file, or if anything is wrong with it, nothing. Says what has changed.
    pub fn reload(&mut self) -> Result<Vec<String>> {
        let config = match &self.file {
            Some(file) => Config::load(file)?,
            None => {
                let gates = self.gates.iter().map(|it| it.configured.clone()).collect();
                Config { gates, ..Config::default() }
            }
        };
        let mut prepared = Vec::new();
        for gate in config.gates {
            let is_new =
                self.gates.iter().all(|supervised| supervised.config.port() != gate.port());
            prepared.push((
                is_new.then(|| Supervised::new(&gate)).transpose()?,
                Certificate::load(&gate)?,
                gate,
            ));
        }
        let (mut old, mut changes) = (std::mem::take(&mut self.gates), Vec::new());
        for (new, certificate, gate) in prepared {
            changes.extend(new.as_ref().map(|_| format!("{}: added", gate.name())));
            let kept =
                || old.extract_if(.., |supervised| supervised.config.port() == gate.port()).next();
            let mut supervised = new.or_else(kept).expect("it is new or kept");
            changes.extend(supervised.config.describe_changes_to(&gate));
            supervised.configured = gate.clone();
            supervised.configure(gate, certificate);
            self.gates.push(supervised);
        }
        changes.extend(old.into_iter().map(|supervised| {
            format!("{}: removed, since the file no longer has its port", supervised.config.name())
        }));
        self.follow();
        info!("reloaded");
        Ok(self.announce(changes, config.warnings))
    }

    /// Changes tunables of one gate or of all, or if any is wrong, nothing.
    pub fn set(
        &mut self,
        name: Option<&str>,
        settings: &[(String, String)],
    ) -> Result<Vec<String>> {
        let mut changed = Vec::new();
        for supervised in self
            .gates
            .iter_mut()
            .filter(|supervised| name.is_none_or(|name| name == supervised.config.name()))
        {
            let mut config = supervised.config.clone();
            settings.iter().try_for_each(|(key, value)| config.set(key, value))?;
            changed.push((supervised, config));
        }
        ensure!(!changed.is_empty(), "there is no such gate; `dbweir status` names them");
        let mut changes = Vec::new();
        for (supervised, config) in changed {
            changes.extend(supervised.config.describe_changes_to(&config));
            supervised.configure(config, supervised.certificate.clone());
        }
        Ok(self.announce(changes, Vec::new()))
    }

    /// Makes a change last, logs it, and gives the lines for whoever asked for it.
    fn announce(&self, mut changes: Vec<String>, mut warnings: Vec<String>) -> Vec<String> {
        // The off switch must work on a full disk too.
        if let Err(error) = self.overrides.save(self.overrides()) {
            warnings.push(format!("a restart will undo this: {error:#}"));
        }
        changes.iter().for_each(|change| info!("{change}"));
        warnings.iter().for_each(|warning| warn!("{warning}"));
        if changes.is_empty() {
            changes.push("No setting has changed.".into());
        }
        changes.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
        changes
    }

    fn overrides(&self) -> Vec<Override> {
        self.gates.iter().flat_map(Supervised::overrides).collect()
    }

    /// Whether every gate's grant thread is at work.
    pub fn is_healthy(&self) -> bool {
        self.running().all(|running| !running.state.table.is_stale(Now::read().stamp))
    }

    /// Lets every waiter in, and detaches.
    pub fn stop(&mut self) {
        self.running().for_each(Running::stop);
        self.gates.clear();
    }

    /// Takes what the gates have seen in the last second.
    pub fn record(&mut self) {
        let has_others = self.gates.len() > 1;
        for supervised in &mut self.gates {
            let gate = supervised.snapshot();
            let (inbox, callers) = match &mut supervised.running {
                Ok(it) => (std::mem::take(&mut *it.state.inbox.lock().unwrap()), it.callers.take()),
                Err(_) => Default::default(),
            };
            if let Some((start, episode)) =
                supervised.recorder.record(&gate, &supervised.config, inbox, callers)
            {
                self.history.record(Entry::new(&gate.name, gate.port, has_others, start, episode));
            }
        }
        self.history
            .cut_short(|port| self.gates.iter().all(|supervised| supervised.config.port() != port));
        self.history.save_if_due();
    }

    pub fn why(&self) -> Vec<Entry> {
        self.history.entries()
    }

    pub fn snapshot(&self) -> Snapshot {
        let gate = |supervised: &Supervised| {
            let throttles = self.throttles.rows(supervised.config.port());
            let mut gate = GateSnapshot { throttles, ..supervised.snapshot() };
            supervised.recorder.complete(&mut gate);
            gate
        };
        Snapshot {
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: explain::timestamp(self.started_at),
            gates: self.gates.iter().map(gate).collect(),
            overrides: self.overrides(),
        }
    }

    /// A snapshot, and a crowd for each of its gates.
    pub fn top(&self) -> (Snapshot, Vec<Crowd>) {
        let snapshot = self.snapshot();
        let crowd = |(supervised, gate): (&Supervised, _)| {
            let crowd = supervised.running.as_ref().map(|running| crowd::of(&running.state, gate));
            Crowd {
                usage: supervised.recorder.usage(),
                cause: supervised.recorder.cause(),
                ..crowd.unwrap_or_default()
            }
        };
        let crowds = self.gates.iter().zip(&snapshot.gates).map(crowd).collect();
        (snapshot, crowds)
    }

    fn running(&self) -> impl Iterator<Item = &Running> {
        self.gates.iter().filter_map(|supervised| supervised.running.as_ref().ok())
    }
}
