//! Runs the controller of elastic work, and spends its share as quotas on the classes' cgroups.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use gate_common::slots::Lane;
use procfs::process::Process;

use crate::{
    admission::{Load, Mode, Share},
    daemon::classes::Classes,
    kernel::{
        cgroup::{Cgroup, Mounts},
        quota::Quotas,
        table::{Mark, SharedTable},
    },
    snapshot::Distribution,
};

/// Writing a quota refills it, so that must not happen in every period.
const TICKS_PER_WRITE: u32 = 5;

/// What the elastic controllers of all gates share.
pub struct Caps {
    quotas: Quotas,
    /// The directories, in either tree, of every cgroup that has held a database or the daemon.
    /// They are never forgotten: a database that is recovering has no listener to be found by.
    vital: BTreeSet<PathBuf>,
}

impl Caps {
    pub fn new(quotas: Quotas) -> Self {
        Self { quotas, vital: BTreeSet::new() }
    }

    pub fn protect(&mut self, database: i32, mounts: &Mounts) {
        for process in [Process::new(database), Process::myself()].into_iter().flatten() {
            self.vital.extend(mounts.knobs_over(&process).first().map(|knob| knob.dir().into()));
            self.vital.extend(mounts.of(&process).map(|cgroup| cgroup.dir));
        }
    }
}

pub struct Elastic {
    port: u16,
    mounts: Mounts,
    table: SharedTable,
    caps: Arc<Mutex<Caps>>,
    share: Share,
    ticks: u32,
    /// The totals at the last tick.
    latency: Distribution,
    requests_cpu: Mark,
    cgroups: BTreeMap<PathBuf, Usage>,
}

#[derive(Default)]
struct Usage {
    total: Option<Duration>,
    /// It has run since the last write.
    active: bool,
}

impl Elastic {
    pub fn new(port: u16, mounts: Mounts, table: SharedTable, caps: Arc<Mutex<Caps>>) -> Self {
        let (share, latency) = Default::default();
        Self {
            port,
            mounts,
            table,
            caps,
            share,
            ticks: 0,
            latency,
            requests_cpu: Mark(0),
            cgroups: BTreeMap::new(),
        }
    }

    pub fn share(&self) -> f64 {
        self.share.get()
    }

    pub fn protect(&self, database: i32) {
        self.caps.lock().unwrap().protect(database, &self.mounts);
    }

    pub fn tick(&mut self, classes: &Classes, load: &Load) -> Result<()> {
        let enforcing = classes.config.policy().mode == Mode::Enforce;
        let elastic =
            classes.cgroups().filter(|(_, found)| enforcing && classes.get(found.class()).elastic);
        self.keep_only(&elastic.map(|(path, _)| path).collect::<Vec<_>>())?;
        if !classes.iter().any(|class| class.elastic) {
            return Ok(());
        }
        let latency = Distribution::total(self.table.rows().map(|stats| &stats.sched_latency));
        let p99 = latency.since(&std::mem::replace(&mut self.latency, latency)).quantile(0.99);
        let mut used = self.used();
        if self.table.slots(Lane::Elastic).count().waiters > 0 {
            // It is paying off a long request, and would use more.
            used = used.max(load.elapsed.mul_f64(self.share.get() * load.cpus));
        }
        self.share.update(load, p99, used);
        self.ticks += 1;
        if self.ticks % TICKS_PER_WRITE == 1 { self.write(load.cpus) } else { Ok(()) }
    }

    /// A cgroup that fails does not hold up the others.
    fn keep_only(&mut self, paths: &[&Path]) -> Result<()> {
        paths.iter().for_each(|&path| _ = self.cgroups.entry(path.into()).or_default());
        let dropped = self.cgroups.extract_if(.., |path, _| !paths.contains(&path.as_path()));
        Vec::from_iter(dropped).iter().map(|(path, _)| self.release(path)).fold(Ok(()), Result::and)
    }

    /// The CPU time of elastic requests and of elastic cgroups since the last tick.
    fn used(&mut self) -> Duration {
        let requests = self.table.sum(|stats| &stats.elastic_nanos);
        let mut used = Duration::from_nanos(self.requests_cpu.advance(requests));
        for (path, usage) in &mut self.cgroups {
            let total = Cgroup::at(self.mounts.root().join(path))
                .and_then(|it| it.cpu_clock())
                .ok()
                .and_then(|clock| clock.read());
            let grown = total
                .zip(usage.total)
                .map_or(Duration::ZERO, |(now, before)| now.saturating_sub(before));
            *usage = Usage { total, active: usage.active || !grown.is_zero() };
            used += grown;
        }
        used
    }

    /// The cgroups that are at work divide the share evenly.
    fn write(&mut self, cpus: f64) -> Result<()> {
        let active = self
            .cgroups
            .values_mut()
            .map(|usage| std::mem::take(&mut usage.active))
            .filter(|&active| active)
            .count();
        let each = self.share.get() * cpus / active.max(1) as f64;
        let results = (self.cgroups.iter()).map(|(path, usage)| match usage.total {
            Some(_) => self.limit(path, each).with_context(|| format!("no quota on {path:?}")),
            // Its job has ended, or has yet to begin.
            None => self.release(path),
        });
        results.fold(Ok(()), Result::and)
    }

    fn release(&self, path: &Path) -> Result<()> {
        self.caps.lock().unwrap().quotas.release(&self.mounts.knob(path), self.port)
    }

    fn limit(&self, path: &Path, cpus: f64) -> Result<()> {
        let (mut caps, knob, dir) =
            (self.caps.lock().unwrap(), self.mounts.knob(path), self.mounts.root().join(path));
        let holds_vital =
            caps.vital.iter().any(|vital| vital.starts_with(&dir) || vital.starts_with(knob.dir()));
        if holds_vital {
            caps.quotas.release(&knob, self.port)?;
        }
        ensure!(!holds_vital, "it holds the database or the daemon");
        caps.quotas.limit(&knob, self.port, cpus)
    }
}

impl Drop for Elastic {
    fn drop(&mut self) {
        // What fails here is tried again when the daemon stops.
        let _ = self.keep_only(&[]);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_quota_is_lifted_though_the_journal_cannot_be_written() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let caps = Mutex::new(Caps::new(Quotas::recover(&dir.path().join("socket"))?));
        let mut elastic = Elastic::new(1, Mounts::find()?, SharedTable::detached(), caps.into());
        // As their paths are absolute, these stand in for cgroups, of either version.
        let cgroups = ["a", "b"].map(|name| dir.path().join(name));
        let files = [
            ("cpu.cfs_quota_us", "-1"),
            ("cpu.cfs_period_us", "100000"),
            ("cpu.max", "max 100000"),
        ];
        let quotas =
            || Vec::from_iter(cgroups.iter().map(|it| Mounts::find().unwrap().knob(it).cpus()));
        for cgroup in &cgroups {
            fs::create_dir(cgroup)?;
            files.iter().try_for_each(|(name, text)| fs::write(cgroup.join(name), text))?;
            elastic.cgroups.insert(cgroup.clone(), Usage::default());
            elastic.limit(cgroup, 0.5)?;
            // The kernel keeps the period when only a quota is written.
            fs::write(cgroup.join("cpu.max"), "50007 100000")?;
        }
        assert_eq!(quotas(), [Some(0.50007); 2]);
        fs::create_dir(dir.path().join("socket.quotas.new"))?;
        assert!(elastic.keep_only(&[]).is_err());
        assert_eq!(quotas(), [None; 2]);
        Ok(())
    }
}
