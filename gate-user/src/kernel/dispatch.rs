//! Lets gates share their scheduler hooks, which run at every task switch on the host.
//!
//! Sharing costs a little, so a daemon's first gate has hooks of its own. So has a gate whose tasks
//! are another's too, since a task is handed to one gate only.

use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result};
use aya::maps::{Array, CgroupArray, MapData, ProgramArray};
use gate_common::abi::MAX_GATES;

use super::{
    cgroup::Cgroup,
    hooks::{Hooks, Links, SCHEDULER},
};

/// Each program, and its tracepoint. The task that leaves is looked at first.
pub(super) const DISPATCHERS: [(&str, &str); 4] = [
    ("dispatch_leaving", "sched_switch"),
    ("dispatch_coming", "sched_switch"),
    ("dispatch_wakeup", "sched_wakeup"),
    ("dispatch_birth", "sched_wakeup_new"),
];

/// One for a daemon.
#[derive(Default)]
pub struct Dispatch {
    first: Weak<Links>,
    shared: Weak<Mutex<Shared>>,
}

/// The hooks stay for as long as any gate uses them.
struct Shared {
    members: Vec<Option<Cgroup>>,
    count: Array<MapData, u32>,
    cgroups: CgroupArray<MapData>,
    /// In the order of [`SCHEDULER`].
    programs: [ProgramArray<MapData>; 3],
    _links: Links,
}

struct Member {
    shared: Arc<Mutex<Shared>>,
    number: u32,
}

impl Dispatch {
    /// Starts following the tasks of `cgroup`, with one gate's programs.
    pub fn follow(&mut self, hooks: &mut Hooks, cgroup: &Cgroup) -> Result<Links> {
        if self.first.strong_count() == 0 {
            let links = Arc::new(hooks.trace_scheduler()?);
            self.first = Arc::downgrade(&links);
            return Ok(Links::keeping(links));
        }
        let shared = self.shared.upgrade().map_or_else(|| Shared::start(hooks), Ok)?;
        self.shared = Arc::downgrade(&shared);
        let joined = shared.lock().unwrap().join(hooks, cgroup)?;
        match joined {
            Some(number) => Ok(Links::keeping(Member { shared, number })),
            None => hooks.trace_scheduler(),
        }
    }
}

impl Shared {
    /// Every gate's object has these programs and maps, and any one of them serves.
    fn start(hooks: &mut Hooks) -> Result<Arc<Mutex<Self>>> {
        let _links = hooks.attach_tracepoints(&DISPATCHERS)?;
        let programs = |name| anyhow::Ok(ProgramArray::try_from(hooks.share_map(name)?)?);
        Ok(Arc::new(Mutex::new(Self {
            programs: [programs("SWITCHES")?, programs("WAKEUPS")?, programs("BIRTHS")?],
            members: vec![None; MAX_GATES as usize],
            count: hooks.share_map("MEMBER_COUNT")?.try_into()?,
            cgroups: hooks.share_map("MEMBERS")?.try_into()?,
            _links,
        })))
    }

    fn join(&mut self, hooks: &mut Hooks, cgroup: &Cgroup) -> Result<Option<u32>> {
        let overlaps =
            |it: &Cgroup| it.dir.starts_with(&cgroup.dir) || cgroup.dir.starts_with(&it.dir);
        if self.members.iter().flatten().any(overlaps) {
            return Ok(None);
        }
        let free = self.members.iter().position(Option::is_none);
        let number = free.context("there are too many gates")? as u32;
        for (programs, name) in self.programs.iter_mut().zip(SCHEDULER) {
            programs.set(number, hooks.tracepoint(name, name)?.fd()?, 0)?;
        }
        self.cgroups.set(number, cgroup.open()?, 0)?;
        self.count.set(0, self.count.get(&0, 0)?.max(number + 1), 0)?;
        self.members[number as usize] = Some(cgroup.clone());
        Ok(Some(number))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut shared = self.shared.lock().unwrap();
        shared.members[self.number as usize] = None;
        // These fail only for a place that is empty already.
        let _ = shared.cgroups.unset(self.number);
        shared.programs.iter_mut().for_each(|programs| _ = programs.clear_index(&self.number));
    }
}
