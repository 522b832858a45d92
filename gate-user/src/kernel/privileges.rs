//! What the daemon must be allowed, and how it gets the CPU when the database has filled it.

use std::fs;

use anyhow::{Result, ensure};
use nix::{
    libc,
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
    },
    unistd::{getpid, getsid},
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

/// A capability that the daemon can do without.
pub struct Optional {
    pub name: &'static str,
    bit: u32,
    /// What happens without it.
    pub loss: &'static str,
}

const OPTIONAL: [Optional; 4] = [
    Optional {
        name: "CAP_SYS_ADMIN",
        bit: 21,
        loss: "the server cannot be probed, nothing yields, and containers are not found",
    },
    Optional {
        name: "CAP_SYS_NICE",
        bit: 23,
        loss: "a busy database can starve the daemon, and nothing yields",
    },
    Optional { name: "CAP_DAC_OVERRIDE", bit: 1, loss: "nothing yields" },
    Optional {
        name: "CAP_KILL",
        bit: 5,
        loss: "no statement can be cancelled, so none of PostgreSQL's is parked",
    },
];

/// Those of the optional capabilities that the process lacks.
pub fn lacking() -> Result<impl Iterator<Item = Optional>> {
    let effective = Process::myself()?.status()?.capeff;
    Ok(OPTIONAL.into_iter().filter(move |optional| effective >> optional.bit & 1 == 0))
}

pub fn first_lacking(names: &[&str]) -> Result<Option<&'static str>> {
    Ok(lacking()?.map(|optional| optional.name).find(|name| names.contains(name)))
}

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

/// A core dump would hold SQL and the TLS key, and `RLIMIT_CORE` does not stop one that is piped.
pub fn forbid_core_dumps() -> Result<()> {
    Ok(prctl::set_dumpable(false)?)
}

/// Each client that is being refused takes a descriptor.
pub fn allow_many_descriptors() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

/// How urgently a thread needs a CPU. A nice value would count only within a scheduling group,
/// and each PostgreSQL backend can be a group of its own, so the first two are real-time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// Ahead of the database, and of the daemon's other threads.
    First = 2,
    /// Ahead of the database.
    Ahead = 1,
    Fair = 0,
}

/// Schedules the calling thread, as far as that is allowed, and says whether it was. Threads that
/// it starts are not affected.
pub fn schedule(urgency: Urgency) -> bool {
    let policy = if urgency == Urgency::Fair { libc::SCHED_OTHER } else { libc::SCHED_FIFO };
    let parameters = libc::sched_param { sched_priority: urgency as i32 };
    // SAFETY: the one pointer is valid for its call. On Linux, zero means the calling thread.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, -20);
        libc::sched_setscheduler(0, policy | libc::SCHED_RESET_ON_FORK, &parameters) == 0
    }
}

/// For the threads that are not real-time. A session that is somebody else's is left alone.
pub fn raise_session() {
    if getsid(None) == Ok(getpid()) {
        // It is refused without leave to be less nice, and then nothing more can be done.
        let _ = fs::write("/proc/self/autogroup", "-20");
    }
}
