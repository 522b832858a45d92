//! Finds the server behind a port: its listeners, its process and its cgroups.

use std::{fs, net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};
use netlink_packet_core::Nla as _;
use netlink_packet_sock_diag::inet::{InetResponse, StateFlags};
use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use procfs::process::{FDTarget, MMapPath, Process};

use super::{
    cgroup::{Cgroup, Mounts},
    quota::Knob,
    sock_diag::{ends, sockets},
};

const MANAGER: &str = "systemd";
const INET_DIAG_CGROUP_ID: u16 = 21;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listener {
    inode: u64,
    cgroup_id: u64,
    pub address: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub listeners: Vec<Listener>,
    /// A socket stays in the cgroup that it was made in, which under socket activation is not
    /// that of the server's tasks.
    pub socket_cgroups: Vec<Cgroup>,
    pub task_cgroup: Cgroup,
    pub pid: i32,
    /// The name of its process.
    pub name: String,
}

/// The TCP listeners on a port, or with zero on any, in the calling thread's network namespace.
pub fn listeners(port: u16) -> Result<Vec<Listener>> {
    let sockets = sockets(port, StateFlags::LISTEN).context("cannot list the listening sockets")?;
    let mut found = Vec::from_iter(sockets.iter().filter_map(listener));
    found.sort();
    Ok(found)
}

fn listener(response: &InetResponse) -> Option<Listener> {
    let [_, address] = ends(response);
    let mut id = [0; 8];
    response
        .nlas
        .iter()
        .find(|nla| nla.kind() == INET_DIAG_CGROUP_ID && nla.value_len() == 8)?
        .emit_value(&mut id);
    Some(Listener {
        inode: response.header.inode.into(),
        cgroup_id: u64::from_ne_bytes(id),
        address,
    })
}

impl Server {
    pub fn behind(listeners: Vec<Listener>, mounts: &Mounts) -> Result<Self> {
        let process = owner(&listeners, mounts)
            .context("cannot see the process that listens; run the daemon on the host")?;
        let mut socket_cgroups = Vec::new();
        for listener in &listeners {
            let cgroup = mounts.by_id(listener.cgroup_id);
            socket_cgroups.push(
                cgroup.context("cannot see the listener's cgroup; run the daemon on the host")?,
            );
        }
        // Hooks are inherited, and a socket must not meet them twice.
        socket_cgroups.sort_by(|a, b| a.dir.cmp(&b.dir));
        socket_cgroups.dedup_by(|inner, outer| inner.dir.starts_with(&outer.dir));
        Ok(Self {
            listeners,
            socket_cgroups,
            task_cgroup: mounts.of(&process)?,
            pid: process.pid,
            name: process.stat()?.comm,
        })
    }

    /// Whether it is still this process, in this cgroup, that serves these listeners.
    pub fn is_current(&self, listeners: &[Listener], mounts: &Mounts) -> bool {
        let cgroup = Process::new(self.pid).ok().and_then(|process| mounts.of(&process).ok());
        // A service manager only holds the socket until its service starts.
        self.name != MANAGER
            && self.listeners == listeners
            && cgroup.as_ref() == Some(&self.task_cgroup)
    }

    /// The very file that the server has mapped, even if an upgrade has since replaced it, or its
    /// path means something else in a container.
    pub fn libssl(&self) -> Result<PathBuf> {
        let is_libssl = |path: &MMapPath| match path {
            MMapPath::Path(path) => path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"libssl.so")),
            _ => false,
        };
        let map = Process::new(self.pid)?.maps()?.into_iter().find(|map| is_libssl(&map.pathname));
        let (start, end) = map.context("the server does not link libssl dynamically")?.address;
        Ok(format!("/proc/{}/map_files/{start:x}-{end:x}", self.pid).into())
    }

    /// Whether the scheduler shares the CPUs out to the server as a whole, so that its tasks' weights
    /// count only among themselves.
    pub fn is_one_group(&self, mounts: &Mounts) -> bool {
        let Ok(process) = Process::new(self.pid) else { return false };
        let knobs = mounts.knobs_over(&process);
        let has_weight = |knob: &Knob| {
            knob.dir().join("cpu.weight").exists()
                || (knobs.len() > 1 && knob.dir().join("cpu.shares").exists())
        };
        let autogroup = fs::read_to_string("/proc/sys/kernel/sched_autogroup_enabled");
        let is_own_session =
            process.stat().is_ok_and(|it| it.session == it.pid && it.num_threads > 1);
        match knobs.iter().position(has_weight) {
            Some(at) => knobs[at].dir().file_name() == self.task_cgroup.dir.file_name(),
            None => is_own_session && autogroup.is_ok_and(|enabled| enabled.trim() == "1"),
        }
    }

    /// The CPUs that the server may really use. Its affinity reflects its cpuset.
    pub fn cpus(&self, mounts: &Mounts) -> Result<f64> {
        let allowed = sched_getaffinity(Pid::from_raw(self.pid))?;
        let count =
            (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).count() as f64;
        Ok(mounts.quota(&Process::new(self.pid)?).map_or(count, |quota| quota.min(count)))
    }
}

/// The oldest process that has one of the listeners open. A service manager holds its services'
/// sockets too, so systemd comes last, and any other gives way to a child in another cgroup.
fn owner(listeners: &[Listener], mounts: &Mounts) -> Option<Process> {
    let listens = |process: &Process| {
        let mut descriptors = process.fd().into_iter().flatten().flatten();
        descriptors.any(|fd| {
            listeners.iter().any(|listener| fd.target == FDTarget::Socket(listener.inode))
        })
    };
    let mut processes: Vec<_> = procfs::process::all_processes()
        .ok()?
        .filter_map(|process| process.ok()?.stat().ok())
        .map(|stat| (stat.comm == MANAGER, stat.starttime, stat.pid, stat.ppid))
        .collect();
    processes.sort_unstable();
    let oldest =
        processes.iter().filter_map(|&(_, _, pid, _)| Process::new(pid).ok()).find(listens)?;
    let home = mounts.of(&oldest).ok();
    let children = processes.iter().filter(|&&(.., parent)| parent == oldest.pid);
    let mut children = children.filter_map(|&(_, _, pid, _)| Process::new(pid).ok());
    children.find(|child| mounts.of(child).ok() != home && listens(child)).or(Some(oldest))
}
