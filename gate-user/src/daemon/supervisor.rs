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
    posts: Vec<Post>,
    host: Host,
}

/// A configured gate, running or not.
pub struct Post {
    /// As the file has it.
    configured: GateConfig,
    /// With what `dbweir set` has changed.
    config: GateConfig,
    certificate: Certificate,
    /// Or why it is not.
    running: Result<Running, String>,
    next_try: Instant,
    recorder: Recorder,
    _lock: UnixDatagram,
}

impl Post {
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
        mut posts: Vec<Post>,
        file: Option<PathBuf>,
        sched_source: Option<Source>,
        quotas: Quotas,
        control_socket: &Path,
    ) -> Result<Self> {
        let caps = Arc::new(Mutex::new(Caps::new(quotas)));
        let overrides = Overrides::of(control_socket);
        overrides.apply(posts.iter_mut().map(|post| &mut post.config));
        let host = Host {
            mounts: Mounts::find()?,
            sched_source,
            control_socket: control_socket.into(),
            caps,
        };
        let mut supervisor = Self {
            file,
            started_at: SystemTime::now(),
            overrides,
            throttles: ThrottleList::of(control_socket),
            history: History::of(control_socket),
            posts,
            host,
        };
        let sites: Vec<_> = supervisor.posts.iter().map(|post| supervisor.find(post)).collect();
        for (index, site) in sites.into_iter().enumerate() {
            let port = supervisor.posts[index].config.port();
            match site.and_then(|site| site.with_context(|| nobody_listens(port))) {
                Ok(site) => supervisor.launch(index, site)?,
                Err(error) if supervisor.file.is_some() => {
                    supervisor.posts[index].wait(format!("{error:#}"))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(supervisor)
    }

    /// A database is protected from quotas before any gate can set one.
    fn find(&self, post: &Post) -> Result<Option<Site>> {
        let site = Site::find(post.config.port(), &self.host.mounts)?;
        Ok(site.inspect(|site| {
            self.host.caps.lock().unwrap().protect(site.server.pid, &self.host.mounts)
        }))
    }

    fn launch(&mut self, index: usize, site: Site) -> Result<()> {
        let post = &mut self.posts[index];
        (post.running, post.next_try) = (Err(String::new()), Instant::now() + RETRY_AFTER);
        let (config, certificate) = (post.config.clone(), post.certificate.clone());
        post.running = Ok(Running::start(config, certificate, site, &self.host)?);
        post.next_try = Instant::now();
        self.publish_throttles();
        Ok(())
    }

    /// Starts the gates whose databases have appeared, or have moved to another namespace. Within
    /// one namespace, a gate follows its database by itself.
    pub fn follow(&mut self) {
        for index in 0..self.posts.len() {
            let post = &self.posts[index];
            let found = match &post.running {
                _ if Instant::now() < post.next_try => continue,
                // A database that has been on the host is not looked for in containers.
                Ok(running) if running.namespace.is_own() => continue,
                Ok(running) if running.state.is_attached() => {
                    Site::at_home(post.config.port(), &self.host.mounts)
                }
                _ => self.find(post),
            };
            let result = match (found, &post.running) {
                (Ok(Some(site)), Ok(running)) if site.namespace == running.namespace => continue,
                (Ok(Some(site)), _) => self.launch(index, site),
                (_, Ok(_)) => continue,
                (Ok(None), _) => Err(anyhow::anyhow!(nobody_listens(post.config.port()))),
                (Err(error), _) => Err(error),
            };
            if let Err(error) = result {
                self.posts[index].wait(format!("{error:#}"));
            }
        }
    }

    /// Applies the file, or if anything is wrong with it, nothing. Says what has changed.
    pub fn reload(&mut self) -> Result<Vec<String>> {
        let file = self
            .file
            .as_ref()
            .context("the daemon was started with --port, so it has no file to reload")?;
        let config = Config::load(file)?;
        let mut prepared = Vec::new();
        for gate in config.gates {
            let is_new = self.posts.iter().all(|post| post.config.port() != gate.port());
            prepared.push((
                is_new.then(|| Post::new(&gate)).transpose()?,
                Certificate::load(&gate)?,
                gate,
            ));
        }
        let (mut old, mut changes) = (std::mem::take(&mut self.posts), Vec::new());
        for (new, certificate, gate) in prepared {
            changes.extend(new.as_ref().map(|_| format!("{}: added", gate.name())));
            let kept = || old.extract_if(.., |post| post.config.port() == gate.port()).next();
            let mut post = new.or_else(kept).expect("it is new or kept");
            changes.extend(post.config.describe_changes_to(&gate));
            post.configured = gate.clone();
            post.configure(gate, certificate);
            self.posts.push(post);
        }
        changes.extend(old.into_iter().map(|post| {
            format!("{}: removed, since the file no longer has its port", post.config.name())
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
        for post in
            self.posts.iter_mut().filter(|post| name.is_none_or(|name| name == post.config.name()))
        {
            let mut config = post.config.clone();
            settings.iter().try_for_each(|(key, value)| config.set(key, value))?;
            changed.push((post, config));
        }
        ensure!(!changed.is_empty(), "there is no such gate; `dbweir status` names them");
        let mut changes = Vec::new();
        for (post, config) in changed {
            changes.extend(post.config.describe_changes_to(&config));
            post.configure(config, post.certificate.clone());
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
        self.posts.iter().flat_map(Post::overrides).collect()
    }

    /// Whether every gate's grant thread is at work.
    pub fn is_healthy(&self) -> bool {
        self.running().all(|running| !running.state.table.is_stale(Now::read().stamp))
    }

    /// Lets every waiter in, and detaches.
    pub fn stop(&mut self) {
        self.running().for_each(Running::stop);
        self.posts.clear();
    }

    /// Takes what the gates have seen in the last second.
    pub fn record(&mut self) {
        let has_others = self.posts.len() > 1;
        for post in &mut self.posts {
            let gate = post.snapshot();
            let (inbox, callers) = match &mut post.running {
                Ok(it) => (std::mem::take(&mut *it.state.inbox.lock().unwrap()), it.callers.take()),
                Err(_) => Default::default(),
            };
            if let Some((start, episode)) =
                post.recorder.record(&gate, &post.config, inbox, callers)
            {
                self.history.record(Entry::new(&gate.name, gate.port, has_others, start, episode));
            }
        }
        self.history.cut_short(|port| self.posts.iter().all(|post| post.config.port() != port));
        self.history.save_if_due();
    }

    pub fn why(&self) -> Vec<Entry> {
        self.history.entries()
    }

    pub fn snapshot(&self) -> Snapshot {
        let gate = |post: &Post| {
            let throttles = self.throttles.rows(post.config.port());
            let mut gate = GateSnapshot { throttles, ..post.snapshot() };
            post.recorder.complete(&mut gate);
            gate
        };
        Snapshot {
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: explain::timestamp(self.started_at),
            gates: self.posts.iter().map(gate).collect(),
            overrides: self.overrides(),
        }
    }

    /// A snapshot, and a crowd for each of its gates.
    pub fn top(&self) -> (Snapshot, Vec<Crowd>) {
        let snapshot = self.snapshot();
        let crowd = |(post, gate): (&Post, _)| {
            let crowd = post.running.as_ref().map(|running| crowd::of(&running.state, gate));
            Crowd {
                usage: post.recorder.usage(),
                cause: post.recorder.cause(),
                ..crowd.unwrap_or_default()
            }
        };
        let crowds = self.posts.iter().zip(&snapshot.gates).map(crowd).collect();
        (snapshot, crowds)
    }

    fn running(&self) -> impl Iterator<Item = &Running> {
        self.posts.iter().filter_map(|post| post.running.as_ref().ok())
    }
}
