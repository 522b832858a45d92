//! Cgroups: where they are, what runs in them, and how much CPU they may use.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use procfs::process::{MountInfo, Process};

/// Where the cgroup trees are mounted. On a hybrid host the cpu controller is still in version 1.
#[derive(Clone, Debug)]
pub struct Mounts {
    v2: MountInfo,
    cpu_v1: Option<MountInfo>,
}

/// A cgroup of the version 2 tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup {
    pub id: u64,
    pub dir: PathBuf,
}

impl Mounts {
    pub fn find() -> Result<Self> {
        let mounts = Process::myself()?.mountinfo()?;
        let v2 = mounts.iter().find(|mount| mount.fs_type == "cgroup2").context(
            "no cgroup v2 file system is mounted; mount one, and enter a namespace with `nsenter --net`, \
             since `ip netns exec` hides it",
        )?;
        let cpu_v1 = mounts
            .iter()
            .find(|mount| mount.fs_type == "cgroup" && mount.super_options.contains_key("cpu"));
        Ok(Self { v2: v2.clone(), cpu_v1: cpu_v1.cloned() })
    }

    pub fn root(&self) -> &Path {
        &self.v2.mount_point
    }

    pub fn by_id(&self, id: u64) -> Option<Cgroup> {
        subtree(self.root()).filter_map(|dir| Cgroup::at(dir).ok()).find(|cgroup| cgroup.id == id)
    }

    pub fn of(&self, process: &Process) -> Result<Cgroup> {
        let own = process.cgroups()?.into_iter().find(|cgroup| cgroup.hierarchy == 0);
        Cgroup::at(within(&self.v2, &own.context("the process is in no v2 cgroup")?.pathname))
    }

    /// The tightest CPU quota on a process's cgroups, in CPUs.
    pub fn quota(&self, process: &Process) -> Option<f64> {
        let tightest = |mount: &MountInfo, path: &str, read: fn(&Path) -> Option<f64>| {
            within(mount, path)
                .ancestors()
                .take_while(|dir| dir.starts_with(&mount.mount_point))
                .filter_map(read)
                .reduce(f64::min)
        };
        process.cgroups().ok()?.into_iter().find_map(|cgroup| match &self.cpu_v1 {
            Some(v1) if cgroup.controllers.iter().any(|name| name == "cpu") => {
                tightest(v1, &cgroup.pathname, quota_v1)
            }
            None if cgroup.hierarchy == 0 => tightest(&self.v2, &cgroup.pathname, quota_v2),
            _ => None,
        })
    }
}

/// The directory of a cgroup, named as `/proc` names it. A mount may show only part of the tree.
fn within(mount: &MountInfo, path: &str) -> PathBuf {
    let path = Path::new(path);
    let relative = path.strip_prefix(&mount.root).or(path.strip_prefix("/")).unwrap_or(path);
    mount.mount_point.join(relative).components().collect()
}

fn subtree(root: &Path) -> impl Iterator<Item = PathBuf> {
    let directories =
        walkdir::WalkDir::new(root).into_iter().filter_entry(|entry| entry.file_type().is_dir());
    directories.flatten().map(walkdir::DirEntry::into_path)
}

fn quota_v2(dir: &Path) -> Option<f64> {
    let text = fs::read_to_string(dir.join("cpu.max")).ok()?;
    let (quota, period) = text.trim().split_once(' ')?;
    Some(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?)
}

fn quota_v1(dir: &Path) -> Option<f64> {
    let number = |name| fs::read_to_string(dir.join(name)).ok()?.trim().parse::<f64>().ok();
    Some(number("cpu.cfs_quota_us")? / number("cpu.cfs_period_us")?).filter(|cpus| *cpus > 0.0)
}

impl Cgroup {
    pub fn at(dir: PathBuf) -> Result<Self> {
        let id = fs::metadata(&dir)
            .with_context(|| format!("cannot open the cgroup {}", dir.display()))?
            .ino();
        Ok(Self { id, dir })
    }

    pub fn open(&self) -> Result<fs::File> {
        fs::File::open(&self.dir)
            .with_context(|| format!("cannot open the cgroup {}", self.dir.display()))
    }

    /// The CPU time of all its tasks, past and present. Version 2 counts this with no controller.
    pub fn cpu_time(&self) -> Option<Duration> {
        let text = fs::read_to_string(self.dir.join("cpu.stat")).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix("usage_usec "))?
            .parse()
            .ok()
            .map(Duration::from_micros)
    }

    /// The threads in it and in its descendants.
    pub fn threads(&self) -> Vec<u32> {
        let lists = subtree(&self.dir)
            .filter_map(|dir| fs::read_to_string(dir.join("cgroup.threads")).ok());
        lists
            .flat_map(|list| list.lines().filter_map(|line| line.parse().ok()).collect::<Vec<_>>())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_quotas_of_both_versions() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name, text| fs::write(dir.path().join(name), text).unwrap();
        write("cpu.max", "max 100000\n");
        write("cpu.cfs_period_us", "100000\n");
        write("cpu.cfs_quota_us", "-1\n");
        assert_eq!((quota_v1(dir.path()), quota_v2(dir.path())), (None, None));
        write("cpu.max", "150000 100000\n");
        write("cpu.cfs_quota_us", "50000\n");
        assert_eq!((quota_v1(dir.path()), quota_v2(dir.path())), (Some(0.5), Some(1.5)));
    }
}
