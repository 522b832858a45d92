//! How many connections PostgreSQL has, and may have.

use std::collections::HashMap;

use anyhow::Result;

use super::{
    Title,
    locks::{self, Locks},
};
use crate::{
    admission::{episodes::pileup::Pileup, headroom::Survey},
    kernel::{cgroup::Cgroup, discover::Server, memory, symbols::Symbols, task},
    servers::Gauge,
};

const MAX_CONNECTIONS: &str = "MaxConnections";
/// Those that ordinary users cannot have. Up to version 15 there is the first, and then the others.
const RESERVES: [&str; 3] =
    ["ReservedBackends", "SuperuserReservedConnections", "ReservedConnections"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Process {
    Backend,
    /// `max_wal_senders` is a limit of its own.
    WalSender,
    Other,
}

struct Postmaster {
    pid: u32,
    cgroup: Cgroup,
    /// The addresses of the settings.
    max_connections: u64,
    reserves: Vec<u64>,
    /// Of the cgroup, so that each one's title is read only once.
    processes: HashMap<u32, Process>,
    locks: Option<Locks>,
}

pub fn open(server: &Server) -> Result<Box<dyn Gauge>> {
    let pid = server.pid as u32;
    let symbols =
        Symbols::read(pid, &[&[MAX_CONNECTIONS][..], &RESERVES, &locks::VARIABLES].concat())?;
    Ok(Box::new(Postmaster {
        pid,
        cgroup: server.task_cgroup.clone(),
        max_connections: symbols.get(MAX_CONNECTIONS)?.address,
        reserves: RESERVES.iter().filter_map(|it| Some(symbols.get(it).ok()?.address)).collect(),
        processes: HashMap::new(),
        locks: Locks::new(&symbols),
    }))
}

impl Postmaster {
    /// None for a child that has no title yet, or has ended.
    fn tell(&self, pid: u32) -> Option<Process> {
        if task::parent(pid)? != self.pid {
            return Some(Process::Other);
        }
        let title = task::title(pid)?;
        Some(match Title::parse(&title)? {
            Title::Backend(_) => Process::Backend,
            _ if Title::has_client(&title) => Process::WalSender,
            _ => Process::Other,
        })
    }
}

impl Gauge for Postmaster {
    fn read(&mut self) -> Option<Survey> {
        let setting = |address| memory::words(self.pid, [address]).map(|[word]| word as u32);
        let reserved = self.reserves.iter().map(|&it| setting(it)).sum::<Option<u32>>()?;
        let limit = setting(self.max_connections)?.checked_sub(reserved);

        // The first round reads the titles, so that the second, which counts, takes only a moment.
        let mut untitled = 0;
        for _ in 0..2 {
            let pids = self.cgroup.threads();
            let tell =
                |&pid| Some((pid, self.processes.get(&pid).copied().or_else(|| self.tell(pid))?));
            let processes = HashMap::from_iter(pids.iter().filter_map(tell));
            (untitled, self.processes) = (pids.len().saturating_sub(processes.len()), processes);
        }
        let count = |wanted| self.processes.values().filter(|&&it| it == wanted).count() as u32;
        let exempt = count(Process::WalSender);
        let sessions = count(Process::Backend) + untitled as u32 + exempt;
        Some(Survey { limit, sessions, exempt, connections: None })
    }

    fn pileup(&self) -> Option<Pileup> {
        let backends = self.processes.iter().filter(|&(_, &it)| it == Process::Backend);
        self.locks.as_ref()?.pileup(backends.map(|(&pid, _)| pid))
    }
}
