//! Looks at what the busy backends are running. It only reads, so it costs a statement nothing.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use gate_common::{
    origin::{ClassId, Match},
    shape::{Hash, Statement},
    statements::{Label, Request, StatementTable, Ticket},
    task::{Activity, Serves, Task},
    time::Nanos,
};

use super::{
    census::Roster,
    disk::DiskReading,
    labels::{Labels, application_hash},
};
use crate::{
    activity::{Client, Sample, Shape, State},
    servers::{Glance, Layout, Role},
};

/// Bounds on one tick's work, while the samples only serve to be shown: looks at backends that are
/// in a statement, and at those that may be. A look takes 3 to 10 µs.
const MAX_BUSY_LOOKS: usize = 256;
const MAX_IDLE_LOOKS: usize = 24;
/// The same for new backends, and for bytes of new statements.
const MAX_INTRODUCTIONS: usize = 256;
const MAX_SCANNED: usize = 256 << 10;
/// CPU time that no sample has stood for is kept for the next, up to this much for each CPU.
const MAX_UNSEEN: Duration = Duration::from_secs(1);

/// A statement in progress, with all that it takes to act on it.
pub struct Observed {
    pub sample: Sample,
    pub request: Request,
    /// The hash of its client's login.
    pub login: Hash,
    pub throttles: [u8; 3],
    /// Read before the statement was, so it is this statement's or an earlier one's.
    pub ticket: Option<Ticket>,
    pub born: u64,
    /// It was not there at the last tick.
    pub is_new: bool,
    pub age: Duration,
    pub cpu_so_far: Duration,
    /// Its backend and workers that want a CPU.
    pub tasks: u32,
    pub has_written: bool,
    pub is_abandoned: bool,
}

/// What one tick's sampling goes by.
#[derive(Clone, Copy)]
pub struct Scene<'s> {
    pub roster: &'s Roster,
    pub labels: &'s Labels,
    pub table: &'s StatementTable,
    pub is_probing: bool,
    pub cpus: f64,
    pub disk: &'s DiskReading,
    pub now: Nanos,
}

pub struct Sampler {
    pub layout: Arc<Layout>,
    backends: HashMap<u32, Backend>,
    hasher: RandomState,
    /// CPU time of statements that were too short to be seen.
    unseen: Duration,
    ticks: u64,
}

struct Backend {
    born: u64,
    client: Arc<Client>,
    login: Hash,
    application: Hash,
    /// The tick of the last look at it.
    looked_at: u64,
    /// It has run since.
    has_stirred: bool,
    statement: Option<Progress>,
}

struct Progress {
    /// Of its text, values and all.
    fingerprint: u64,
    shape: Shape,
    request: Request,
    tags: Vec<Hash>,
    started: Nanos,
    cpu: Duration,
}

impl Sampler {
    pub fn new(layout: Layout) -> Self {
        let (backends, hasher) = Default::default();
        Self { layout: layout.into(), backends, hasher, unseen: Duration::ZERO, ticks: 0 }
    }

    /// The PIDs of those that it knows.
    pub fn backends(&self) -> Vec<u32> {
        self.backends.keys().copied().collect()
    }

    pub fn sample(&mut self, scene: Scene) -> Vec<Observed> {
        self.ticks += 1;
        self.backends.retain(|&pid, _| scene.roster.task(pid).is_some());
        let work = self.survey(scene);
        let (mut budget, mut observed) = (MAX_SCANNED, Vec::new());
        for pid in self.choose(scene, &work) {
            let work = work.get(&pid).copied().unwrap_or_default();
            observed.extend(self.look(pid, work, scene, &mut budget));
        }
        self.share_out(work.values().map(|it| it.cpu).sum(), &mut observed, scene.cpus);
        observed
    }

    /// Gets to know the backends that have run, and adds their workers' work to theirs.
    fn survey(&mut self, scene: Scene) -> HashMap<u32, Work> {
        let roster = scene.roster;
        let must_know_all = scene.is_probing || scene.labels.has_login_classes;
        let mut introductions = if must_know_all { MAX_INTRODUCTIONS } else { MAX_IDLE_LOOKS };
        let mut work: HashMap<_, Work> = HashMap::new();
        let mut tasks = Vec::from_iter(roster.tasks());
        tasks.sort_by_cached_key(|(_, task)| {
            (task.activity() == Activity::Asleep, task.serves() == Serves::Nobody)
        });
        let is_threaded = self.layout.is_threaded();
        let role_of = |pid| if is_threaded { Some(Role::Backend) } else { roster.role(pid) };
        for (sighting, task) in tasks {
            let is_runnable = task.activity() != Activity::Asleep;
            let is_known = self.backends.contains_key(&sighting.pid);
            if !is_threaded && task.role.get() == 0
                || !is_known && role_of(sighting.pid) == Some(Role::Backend)
            {
                let Some(left) = introductions.checked_sub(1) else { continue };
                introductions = left;
            }
            let pid = match role_of(sighting.pid) {
                Some(Role::Backend) if self.greet(sighting.pid, task, scene).is_some() => {
                    sighting.pid
                }
                Some(Role::Worker { .. }) => roster.leader_of(sighting.pid).unwrap_or(0),
                _ => continue,
            };
            // What a backend has used before it is known may be its login, which is no statement's.
            let is_login = pid == sighting.pid && !is_known && !task.is_long();
            let work = work.entry(pid).or_default();
            work.cpu += if is_login { Duration::ZERO } else { sighting.cpu };
            work.tasks += u32::from(is_runnable);
        }
        work
    }

    /// Knows a backend from now on, and tells the kernel side whose it is.
    fn greet(&mut self, pid: u32, task: &Task, scene: Scene) -> Option<()> {
        let enrolled = || scene.table.backends.get(pid.into()).filter(|it| it.client.get() != 0);
        let layout = self.layout.clone();
        if !self.backends.contains_key(&pid) || scene.is_probing && enrolled().is_none() {
            self.introduce(pid, &layout.glance(pid)?)?;
        } else if layout.is_threaded() && scene.labels.has_login_classes {
            // A thread's next connection must not have the class of its last.
            let glance = layout.glance(pid)?;
            if glance.born != self.backends.get(&pid)?.born {
                self.introduce(pid, &glance)?;
            }
        }
        let backend = self.backends.get_mut(&pid)?;
        backend.has_stirred = true;
        let label = backend.label(task, scene);
        if backend.statement.is_none() {
            task.set_login_class(
                label.class.min(scene.table.label(backend.application).class).class(),
            );
        }
        if scene.is_probing {
            let entry = &scene.table.backends.at(scene.table.enrol(pid, backend.born)?).value;
            entry.label.set(label.pack());
            entry.client.set(backend.login.0);
        }
        Some(())
    }

    /// Brings what is known of a backend up to date. A pooler changes the application at will.
    fn introduce(&mut self, pid: u32, glance: &Glance) -> Option<&mut Backend> {
        if self.backends.get(&pid).is_none_or(|known| known.born != glance.born) {
            self.backends.remove(&pid);
            let client = glance.client()?;
            let backend = Backend {
                born: glance.born,
                login: Hash(self.hasher.hash_one(&client) | 1),
                client: client.into(),
                application: application_hash(b""),
                looked_at: 0,
                has_stirred: true,
                statement: None,
            };
            self.backends.insert(pid, backend);
        } else if self.layout.is_threaded() {
            let (backend, client) = (self.backends.get_mut(&pid)?, glance.client()?);
            if *backend.client != client {
                backend.login = Hash(self.hasher.hash_one(&client) | 1);
                backend.client = client.into();
            }
        }
        let (backend, name) = (self.backends.get_mut(&pid)?, glance.application());
        if backend.application != application_hash(&name) {
            backend.application = application_hash(&name);
            Arc::make_mut(&mut backend.client).application = String::from_utf8_lossy(&name).into();
        }
        Some(backend)
    }

    /// Those that are at work, and a few of the rest, which may be asleep in a statement. Where
    /// there are too many, they take turns.
    fn choose(&mut self, scene: Scene, work: &HashMap<u32, Work>) -> Vec<u32> {
        let (mut busy, mut idle) = (Vec::new(), Vec::new());
        for (&pid, backend) in &self.backends {
            let is_at_work = backend.statement.is_some()
                || work.get(&pid).is_some_and(|work| work.tasks > 0)
                || scene.disk.readers.contains(&pid)
                || scene.roster.task(pid).is_some_and(Task::is_unanswered);
            if is_at_work || backend.has_stirred {
                if is_at_work { &mut busy } else { &mut idle }.push((backend.looked_at, pid));
            }
        }
        let max_busy = if scene.is_probing { usize::MAX } else { MAX_BUSY_LOOKS };
        let turns = [(busy, max_busy), (idle, MAX_IDLE_LOOKS)].map(|(mut all, max)| {
            all.sort_unstable();
            all.into_iter().take(max).map(|(_, pid)| pid)
        });
        turns.into_iter().flatten().collect()
    }

    /// `budget` is how many more bytes may be scanned.
    fn look(&mut self, pid: u32, work: Work, scene: Scene, budget: &mut usize) -> Option<Observed> {
        let (task, table) = (scene.roster.task(pid)?, scene.table);
        let entry = table.backends.get(pid.into()).filter(|_| scene.is_probing);
        let ticket = entry.map(|entry| entry.ticket());
        let started = entry.map(|entry| Nanos(entry.started.get())).filter(|&it| it != Nanos(0));

        let backend = self.backends.get_mut(&pid)?;
        (backend.looked_at, backend.has_stirred) = (self.ticks, false);
        let last = backend.statement.take();
        let layout = self.layout.clone();
        let glance = layout.glance(pid)?;
        if !glance.has_statement() {
            // Only a class by application needs to know of a change between statements.
            return scene.labels.has_login_classes.then(|| self.introduce(pid, &glance)).and(None);
        }
        let sql = glance.statement()?;
        let fingerprint = self.hasher.hash_one(&sql);
        let mut last = last.filter(|last| last.fingerprint == fingerprint);
        let is_new = last.as_ref().is_none_or(|last| match started {
            Some(started) => started != last.started,
            None => !task.is_long() && !work.cpu.is_zero() && work.tasks == 1,
        });
        if last.is_none() {
            *budget = budget.checked_sub(sql.len())?;
            glance.confirms(&sql).then_some(())?;
        }
        let mut progress =
            last.take().unwrap_or_else(|| Progress::of(glance.parse(&sql), fingerprint));
        if is_new {
            (progress.started, progress.cpu) = (started.unwrap_or(scene.now), Duration::ZERO);
        }
        let age = scene.now.since(progress.started).duration();
        progress.cpu += if is_new { work.cpu.min(age) } else { work.cpu };

        let backend = self.introduce(pid, &glance)?;
        let tagged = table.first_class_of(&progress.tags);
        let request = Request { tagged, application: backend.application, ..progress.request };
        let (class, throttles) = table.sort(backend.label(task, scene), &request);
        task.set_login_class(class);
        let observed = Observed {
            sample: backend.sample(pid, &progress, class, state_of(task, work, scene), work.cpu),
            request,
            login: backend.login,
            throttles,
            ticket,
            born: glance.born,
            is_new,
            age,
            cpu_so_far: progress.cpu,
            tasks: work.tasks,
            has_written: glance.has_written,
            is_abandoned: task.is_abandoned(),
        };
        backend.statement = Some(progress);
        Some(observed)
    }

    /// A statement that has lasted the whole tick has its backend's CPU time. The rest is shared
    /// among the new ones, which stand for all that have come and gone.
    fn share_out(&mut self, total: Duration, observed: &mut [Observed], cpus: f64) {
        let lasting: Duration =
            observed.iter().filter(|it| !it.is_new).map(|it| it.sample.cpu).sum();
        self.unseen = (self.unseen + total.saturating_sub(lasting)).min(MAX_UNSEEN.mul_f64(cpus));
        let tasks: u32 = observed.iter().filter(|it| it.is_new).map(|it| it.tasks).sum();
        let each = self.unseen.checked_div(tasks).unwrap_or_default();
        self.unseen -= each * tasks;
        for it in observed.iter_mut().filter(|it| it.is_new) {
            it.sample.cpu = each * it.tasks;
        }
    }
}

/// Of a backend and its parallel workers, during one tick.
#[derive(Clone, Copy, Default)]
struct Work {
    cpu: Duration,
    /// Those that want a CPU now.
    tasks: u32,
}

fn state_of(task: &Task, work: Work, scene: Scene) -> State {
    match (work.tasks, task.is_lowered()) {
        (0, _) if scene.disk.readers.contains(&task.pid()) => State::Reading,
        (0, _) => State::Waiting,
        (_, true) => State::Yielding,
        (_, false) => State::Running,
    }
}

impl Backend {
    fn label(&self, task: &Task, scene: Scene) -> Label {
        scene.labels.of_client(&self.client, task.class(), &scene.roster.classes)
    }

    fn sample(
        &self,
        pid: u32,
        of: &Progress,
        class: ClassId,
        state: State,
        cpu: Duration,
    ) -> Sample {
        Sample {
            pid,
            client: self.client.clone(),
            shape: of.shape.clone(),
            class: class.0,
            state,
            cpu,
        }
    }
}

impl Progress {
    fn of(Statement { id, kind, text, tags }: Statement, fingerprint: u64) -> Self {
        Self {
            fingerprint,
            shape: Shape { id, text: text.into() },
            request: Request {
                state: 0,
                shape: id,
                kind,
                tagged: Match::NONE,
                application: Hash(0),
            },
            tags,
            started: Nanos(0),
            cpu: Duration::ZERO,
        }
    }
}
