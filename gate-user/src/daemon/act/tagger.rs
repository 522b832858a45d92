//! Keeps the kernel side's view of the classes true, while their cgroups come and go.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use gate_common::origin::{CLASSES, ClassId, Match};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use crate::{
    daemon::classes::Classes,
    kernel::{
        cgroup::Cgroup,
        classes::ClassMaps,
        hooks::{Hooks, Links},
        table::SharedTable,
    },
};

pub struct Tagger {
    maps: ClassMaps,
    root: PathBuf,
    /// A job connects within milliseconds of its cgroup's birth, so polling would be too late.
    births: Inotify,
    /// By cgroup id.
    tagged: BTreeMap<u64, (Match, Links)>,
}

impl Tagger {
    pub fn new(maps: ClassMaps, root: &Path) -> Result<Self> {
        let births = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)
            .context("cannot watch for new cgroups")?;
        Ok(Self { maps, root: root.into(), births, tagged: BTreeMap::new() })
    }

    pub fn configure(
        &mut self,
        classes: &Classes,
        table: &SharedTable,
        hooks: &mut Hooks,
    ) -> Result<()> {
        for id in (0..CLASSES as u8).map(ClassId) {
            let class = classes.get(id);
            table.set_class(id, classes.place_of(id), class.treatment(), class.elastic);
        }
        self.maps.set_networks(classes.networks())?;
        let followed = self.follow(classes, hooks);
        table.classes_changed();
        followed
    }

    /// Tags the classes' cgroups that exist now. A cgroup that fails does not hold up the others.
    pub fn follow(&mut self, classes: &Classes, hooks: &mut Hooks) -> Result<()> {
        while self.births.read_events().is_ok() {}
        let mut wanted = BTreeMap::new();
        for (path, found) in classes.cgroups() {
            // From the root down, so that a birth is either seen now or announced later.
            for parent in Vec::from_iter(path.ancestors().skip(1)).into_iter().rev() {
                let _ = self.births.add_watch(&self.root.join(parent), AddWatchFlags::IN_CREATE);
            }
            if let Ok(cgroup) = Cgroup::at(self.root.join(path)) {
                wanted.entry(cgroup.id).or_insert((cgroup, found));
            }
        }
        for (id, _) in self.tagged.extract_if(.., |id, _| !wanted.contains_key(id)) {
            self.maps.remove_cgroup(id);
        }
        let tag = |(cgroup, found)| self.tag(&cgroup, found, hooks);
        wanted.into_values().map(tag).fold(Ok(()), Result::and)
    }

    fn tag(&mut self, cgroup: &Cgroup, found: Match, hooks: &mut Hooks) -> Result<()> {
        match self.tagged.entry(cgroup.id) {
            Entry::Occupied(entry) if entry.get().0 == found => return Ok(()),
            Entry::Occupied(mut entry) => entry.get_mut().0 = found,
            Entry::Vacant(entry) => {
                let links = hooks.tag(cgroup).with_context(|| {
                    format!("cannot tag the clients in {}", cgroup.dir.display())
                })?;
                entry.insert((found, links));
            }
        }
        self.maps.set_cgroup(cgroup.id, found)
    }
}

/// Readable when a cgroup may have appeared.
impl AsFd for Tagger {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.births.as_fd()
    }
}
