//! What a daemon takes of the machine, as the kernel accounts for it.

use std::{
    collections::{BTreeMap, HashMap},
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::libc;
use procfs::process::{MMapPath, Process};

use crate::{bpf::BpfObject, gate::Gate};

pub(crate) const MEGABYTE: u64 = 1_000_000;
/// The most that a daemon with one gate may take, up to 10,000 connections.
pub const MAX_MEMORY: u64 = 64 * MEGABYTE;

pub fn megabytes(bytes: u64) -> f64 {
    bytes as f64 / MEGABYTE as f64
}

/// Memory is in bytes.
#[derive(Debug)]
pub struct Footprint {
    /// Without the maps that are mapped into the process, which `kernel` has.
    resident: u64,
    /// What its maps and programs have locked.
    kernel: u64,
    /// What its storage takes in each socket.
    pub per_socket: u64,
    pub descriptors: usize,
    pub(crate) objects: Vec<BpfObject>,
}

impl Footprint {
    pub fn memory(&self, connections: usize) -> u64 {
        self.resident + self.kernel + self.per_socket * connections as u64
    }
}

impl Gate {
    pub fn footprint(&self) -> Result<Footprint> {
        const SOCKET_STORAGE: u64 = 24;
        let infos = fs::read_dir(format!("/proc/{}/fdinfo", self.daemon.id()))?;
        // A descriptor may be closed before it is read.
        let infos = infos.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok());
        let infos = Vec::from_iter(infos);
        let objects: BTreeMap<_, _> = (infos.iter().map(|info| numbers(info)))
            .filter_map(|info| Some((described_by(&info)?, info)))
            .collect();
        let storage = objects.values().filter(|info| info.get("map_type") == Some(&SOCKET_STORAGE));
        let footprint = Footprint {
            resident: resident(&self.process()?)?,
            kernel: objects.values().filter_map(|info| info.get("memlock")).sum(),
            per_socket: storage.map(|info| socket_storage(info["value_size"])).sum(),
            descriptors: infos.len(),
            objects: objects.keys().copied().collect(),
        };
        ensure!(footprint.kernel > 0, "the daemon has no maps: {footprint:?}");
        Ok(footprint)
    }

    /// All that the daemon's threads have used so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        let threads = self.process()?.tasks()?;
        threads.map(|task| Ok(Duration::from_nanos(task?.schedstat()?.sum_exec_runtime))).sum()
    }

    /// What the daemon uses during the next `span`.
    pub fn percent_of_a_core(&self, span: Duration) -> Result<f64> {
        let (start, before) = (Instant::now(), self.cpu_time()?);
        thread::sleep(span);
        // A thread that has ended takes its time with it.
        let used = self.cpu_time()?.checked_sub(before).context("one of its threads has ended")?;
        Ok(100.0 * used.div_duration_f64(start.elapsed()))
    }

    pub fn has_real_time_threads(&self) -> Result<bool> {
        let policies = self.process()?.tasks()?.filter_map(|task| task.ok()?.stat().ok()?.policy);
        Ok(policies.into_iter().any(|policy| policy == libc::SCHED_FIFO as u32))
    }

    fn process(&self) -> Result<Process> {
        Ok(Process::new(self.daemon.id().try_into()?)?)
    }
}

fn resident(process: &Process) -> Result<u64> {
    let is_map = |path: &MMapPath| matches!(path, MMapPath::Path(path) if path.as_os_str() == "anon_inode:bpf-map");
    let own = process.smaps()?.into_iter().filter(|mapping| !is_map(&mapping.pathname));
    own.map(|mapping| mapping.extension.map.get("Rss").copied().context("smaps has no Rss")).sum()
}

/// The kernel charges this to the socket and shows it nowhere, so it is worked out from above: an
/// element with a header, rounded up as the allocator does, and the socket's list of elements.
fn socket_storage(value_size: u64) -> u64 {
    (128 + value_size).next_power_of_two() + 256
}

/// The fields of an `fdinfo` file that are numbers.
fn numbers(info: &str) -> HashMap<&str, u64> {
    let fields = info.lines().filter_map(|line| line.split_once(':'));
    fields.filter_map(|(name, value)| Some((name, value.trim().parse().ok()?))).collect()
}

fn described_by(info: &HashMap<&str, u64>) -> Option<BpfObject> {
    let id = |name| info.get(name).map(|&id| id as u32);
    // A link names its program too.
    let link = id("link_id").map(BpfObject::Link);
    link.or(id("prog_id").map(BpfObject::Program)).or(id("map_id").map(BpfObject::Map))
}
