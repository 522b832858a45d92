//! What the daemon must be allowed, and how it gets the CPU when the database has filled it.

use anyhow::{Result, ensure};
use nix::{
    libc,
    sys::resource::{Resource, getrlimit, setrlimit},
};
use procfs::process::Process;

/// Each capability's name and bit.
const CAPABILITIES: [(&str, u32); 6] = [
    ("CAP_BPF", 39),
    ("CAP_PERFMON", 38),
    ("CAP_NET_ADMIN", 12),
    ("CAP_NET_RAW", 13),
    ("CAP_SYS_PTRACE", 19),
    ("CAP_DAC_READ_SEARCH", 2),
];

pub fn check() -> Result<()> {
    let effective = Process::myself()?.status()?.capeff;
    let missing: Vec<_> = CAPABILITIES
        .iter()
        .filter(|(_, bit)| effective >> bit & 1 == 0)
        .map(|(name, _)| *name)
        .collect();
    ensure!(
        missing.is_empty(),
        "the daemon lacks {}; run it as root, for example with sudo",
        missing.join(", ")
    );
    Ok(())
}

/// Each client that is being refused takes a descriptor.
pub fn allow_many_descriptors() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

/// Puts the calling thread ahead of the database's tasks. A nice value would count only within a
/// scheduling group, and each PostgreSQL backend can be a group of its own.
pub fn run_first() -> nix::Result<()> {
    let parameters = libc::sched_param { sched_priority: 1 };
    // SAFETY: the pointer is valid for the call, and zero means the calling thread.
    nix::errno::Errno::result(unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &parameters) })
        .map(drop)
}

/// Favours the calling thread within its scheduling group, where that is allowed.
pub fn run_early() {
    // SAFETY: the call takes no pointers. On Linux, zero means the calling thread.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
}
