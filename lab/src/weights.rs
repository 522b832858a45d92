//! The CPU weights of the servers' tasks, as the kernel has them.

use std::{collections::BTreeSet, fs};

use anyhow::Result;

use crate::Lab;

/// A task's nice value, and its autogroup's. None once it has ended.
pub fn niceness(pid: u32) -> Option<[i8; 2]> {
    let read = |name| fs::read_to_string(format!("/proc/{pid}/task/{pid}/{name}")).ok();
    let own = read("stat")?.rsplit_once(") ")?.1.split(' ').nth(16)?.parse().ok()?;
    let group = fs::read_to_string(format!("/proc/{pid}/autogroup")).ok()?;
    Some([own, group.split_whitespace().last()?.parse().ok()?])
}

impl Lab {
    /// The servers' tasks that are nicer than they were started.
    pub fn lowered_tasks(&self) -> Result<BTreeSet<u32>> {
        let cgroups = fs::read_dir(self.cgroup().path())?.flatten();
        let servers = cgroups.filter(|it| {
            ["database", "service"]
                .iter()
                .any(|kind| it.file_name().to_string_lossy().starts_with(kind))
        });
        let lists =
            servers.filter_map(|it| fs::read_to_string(it.path().join("cgroup.threads")).ok());
        let tasks = String::from_iter(lists);
        let tasks = tasks.lines().filter_map(|line| line.parse().ok());
        Ok(tasks.filter(|&pid| niceness(pid).is_some_and(|it| it != [0, 0])).collect())
    }
}
