//! Turns on cgroup v2's cpu controller above a cgroup that needs a quota, and off again.
//!
//! The controller regroups the cgroup's siblings for the scheduler, and ends their autogroups. So
//! it is turned on only along that one path, and only for as long as the quota stands.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::state_file::StateFile;

const SWITCH: &str = "cgroup.subtree_control";

/// The controller's settings, and how each begins while nobody has used it.
const UNUSED: [(&str, &str); 3] = [("cpu.max", "max "), ("cpu.weight", "100\n"), ("cpu.idle", "0")];

pub struct CpuController {
    journal: StateFile<BTreeSet<PathBuf>>,
    /// The cgroups in which this daemon has turned it on.
    enabled: BTreeSet<PathBuf>,
}

impl CpuController {
    /// Takes over what a crashed daemon with this control socket had turned on.
    pub fn recover(control_socket: &Path) -> Result<Self> {
        let journal = StateFile::beside(control_socket, "controllers");
        Ok(Self { enabled: journal.read()?.unwrap_or_default(), journal })
    }

    /// It may be called again and again: systemd turns off what none of its units asks for.
    pub fn enable_for(&mut self, cgroup: &Path) -> Result<()> {
        let lacks_it = |dir: &&Path| {
            fs::read_to_string(dir.join(SWITCH))
                .is_ok_and(|names| names.split_whitespace().all(|name| name != "cpu"))
        };
        let above = Vec::from_iter(cgroup.ancestors().skip(1).take_while(lacks_it));
        for dir in above.into_iter().rev() {
            if self.enabled.insert(dir.into()) {
                self.save().inspect_err(|_| _ = self.enabled.remove(dir))?;
            }
            fs::write(dir.join(SWITCH), "+cpu").with_context(|| {
                format!("cannot turn on the cpu controller in {}", dir.display())
            })?;
        }
        Ok(())
    }

    /// Turns it off wherever it serves none of these cgroups. Where somebody else has come to
    /// use it, it is left to them.
    pub fn keep_for(&mut self, cgroups: &[&Path]) -> Result<()> {
        let is_spare = |dir: &PathBuf| !cgroups.iter().any(|cgroup| cgroup.starts_with(dir));
        let spare = Vec::from_iter(self.enabled.extract_if(.., is_spare));
        for dir in spare.iter().rev().filter(|dir| !is_used_below(dir)) {
            // It fails if the cgroup is gone, or if a child passes the controller on.
            let _ = fs::write(dir.join(SWITCH), "-cpu");
        }
        if spare.is_empty() { Ok(()) } else { self.save() }
    }

    fn save(&self) -> Result<()> {
        self.journal.write(Some(&self.enabled).filter(|enabled| !enabled.is_empty()))
    }
}

fn is_used_below(dir: &Path) -> bool {
    fs::read_dir(dir).into_iter().flatten().flatten().any(|child| {
        UNUSED.iter().any(|(file, unused)| {
            fs::read_to_string(child.path().join(file)).is_ok_and(|text| !text.starts_with(unused))
        })
    })
}
