//! Cgroups for classes to name, and their CPU quotas. All are inside the lab's scope.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use super::class;
use crate::{Lab, place::Place, process::Process, scope::Roots};

/// So much CPU time in each period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub time: Duration,
    pub period: Duration,
}

impl Quota {
    pub fn cpus(self) -> f64 {
        self.time.div_duration_f64(self.period)
    }
}

pub struct Cgroup {
    roots: Roots,
    /// Relative to the roots.
    name: PathBuf,
}

impl Cgroup {
    /// Names a cgroup inside this one, which does not exist until it is made.
    pub fn child(&self, name: &str) -> Self {
        Self { roots: self.roots.clone(), name: self.name.join(name) }
    }

    pub fn make(self) -> Result<Self> {
        fs::create_dir_all(self.path())?;
        Ok(self)
    }

    /// Makes the cgroup, as one that can be given a quota.
    pub fn make_with_cpu_controller(self) -> Result<Self> {
        fs::create_dir_all(self.path())?;
        if let Some(twin) = self.twin() {
            fs::create_dir_all(&twin)?;
            for member in read(&self.path(), "cgroup.procs")?.lines() {
                // A member may have ended by now.
                let _ = fs::write(twin.join("cgroup.procs"), member);
            }
        } else {
            let above = self.name.ancestors().skip(1).filter(|name| name.parent().is_some());
            for name in Vec::from_iter(above).into_iter().rev() {
                fs::write(self.roots.unified.join(name).join("cgroup.subtree_control"), "+cpu")?;
            }
        }
        Ok(self)
    }

    /// A `[[gate.class]]` for this cgroup, with further `settings`.
    pub fn class(&self, name: &str, settings: &str) -> String {
        class(name, &format!("cgroups = [\"{}\"]\n{settings}", self.name.display()))
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    pub fn quota(&self) -> Result<Option<Quota>> {
        let both = match self.twin() {
            Some(twin) => read(&twin, "cpu.cfs_quota_us")? + &read(&twin, "cpu.cfs_period_us")?,
            None => read(&self.path(), "cpu.max")?,
        };
        let (time, period) = both.trim().split_once([' ', '\n']).context("there is no period")?;
        Ok(match time {
            "max" | "-1" => None,
            _ => Some(Quota { time: micros(time)?, period: micros(period)? }),
        })
    }

    pub fn set_quota(&self, quota: Quota) -> Result<()> {
        let (time, period) = (quota.time.as_micros(), quota.period.as_micros());
        if let Some(twin) = self.twin() {
            fs::write(twin.join("cpu.cfs_period_us"), period.to_string())?;
            fs::write(twin.join("cpu.cfs_quota_us"), time.to_string())?;
        } else {
            fs::write(self.path().join("cpu.max"), format!("{time} {period}"))?;
        }
        Ok(())
    }

    /// All that its members have used so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        let stat = read(&self.path(), "cpu.stat")?;
        let usage = stat.lines().find_map(|line| line.strip_prefix("usage_usec "));
        micros(usage.context("cpu.stat gives no usage")?)
    }

    /// The host and the CPU of `like`, in this cgroup.
    pub fn place(&self, like: &Place) -> Place {
        like.in_cgroup(self.path()).with_twin(self.twin().filter(|twin| twin.exists()))
    }

    pub fn path(&self) -> PathBuf {
        self.roots.unified.join(&self.name)
    }

    /// Where a hybrid host keeps this cgroup's quota.
    fn twin(&self) -> Option<PathBuf> {
        self.roots.cpu.as_ref().map(|root| root.join(&self.name))
    }
}

impl Lab {
    /// The cgroup that holds all of the lab's others.
    pub fn cgroup(&self) -> Cgroup {
        Cgroup { roots: self.scope.roots().clone(), name: self.scope.name().into() }
    }

    pub fn database_cgroup(&self) -> Result<Cgroup> {
        let memberships = match self.services.first() {
            Some(service) => fs::read_to_string(format!("/proc/{}/cgroup", service.pid()))?,
            None => self.connect()?.value("SELECT pg_read_file('/proc/self/cgroup')")?,
        };
        let unified = memberships.lines().find(|line| line.starts_with("0::"));
        let (_, name) = unified.and_then(|it| it.rsplit_once('/')).context("it has no cgroup")?;
        Ok(self.cgroup().child(name))
    }

    /// Starts a program in `cgroup` that takes all it can get of the database's CPU.
    pub fn hog(&self, cgroup: &Cgroup) -> Result<Process> {
        let mut command = cgroup.place(&self.server).command("sh");
        Process::start(command.args(["-c", "while :; do :; done"]), self.dir())
    }
}

fn read(cgroup: &Path, file: &str) -> Result<String> {
    let path = cgroup.join(file);
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}

fn micros(text: &str) -> Result<Duration> {
    Ok(Duration::from_micros(text.parse()?))
}
