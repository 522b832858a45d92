//! A task's CPU weight, and the ledger from which it is put back whatever happens to the daemon.
//!
//! Where autogroup is on, each of PostgreSQL's backends is a group of its own, and only the group's
//! nice value counts. Elsewhere only the task's does. So both are set.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::libc;

use super::task;

const NICEST: i8 = 19;
const LEAST_NICE: i8 = -20;
/// The steps that give any task the greatest weight.
pub const HURRY: i8 = LEAST_NICE - NICEST;
/// Each step of niceness divides a weight by this.
const STEP: f64 = 1.25;
const NO_GROUP: i8 = i8::MAX;

/// How many steps nicer a task must be to have no less than this share of its weight.
pub fn steps_for(share: f64) -> i8 {
    (-share.log(STEP)).clamp(0.0, NICEST.into()) as i8
}

/// A task's weight as it was before the gate touched it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Original {
    pub pid: u32,
    /// Tells it from a later task with the same PID.
    started: u64,
    nice: i8,
    /// None unless it has an autogroup to itself.
    group_nice: Option<i8>,
}

impl Original {
    /// None if it has ended.
    pub fn read(pid: u32) -> Option<Self> {
        let stat = task::stat(pid)?;
        let is_alone = stat.session == stat.pid && stat.num_threads == 1;
        let group = is_alone.then(|| fs::read_to_string(autogroup(pid)).ok()).flatten();
        let group_nice = group.and_then(|text| text.split_whitespace().last()?.parse().ok());
        Some(Self { pid, started: stat.starttime, nice: stat.nice as i8, group_nice })
    }

    /// What a task that was born of this one while it yielded should have had.
    pub fn of_child(self, pid: u32) -> Option<Self> {
        Some(Self { nice: self.nice, group_nice: None, ..Self::read(pid)? })
    }

    /// Makes the task so many steps nicer than it was. With none, it is as it was.
    pub fn nicer_by(self, steps: i8) -> io::Result<()> {
        if task::stat(self.pid).is_none_or(|stat| stat.starttime != self.started) {
            return Ok(());
        }
        let nicer = |nice: i8| (nice + steps).clamp(LEAST_NICE, NICEST);
        // SAFETY: the call takes no pointer. On Linux it acts on the one thread.
        let status =
            unsafe { libc::setpriority(libc::PRIO_PROCESS, self.pid, nicer(self.nice).into()) };
        let own = if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
        let group = self
            .group_nice
            .map_or(Ok(()), |nice| fs::write(autogroup(self.pid), nicer(nice).to_string()));
        // It may have ended meanwhile.
        own.and(group).or_else(|error| task::stat(self.pid).map_or(Ok(()), |_| Err(error)))
    }

    fn to_bytes(self) -> [u8; LINE] {
        let [nice, group] = [self.nice, self.group_nice.unwrap_or(NO_GROUP)].map(|it| it as u8);
        let rest = u64::from(self.pid) << 16 | u64::from(u16::from_be_bytes([nice, group]));
        (u128::from(self.started) << 64 | u128::from(rest)).to_be_bytes()
    }

    fn from_bytes(bytes: [u8; LINE]) -> Self {
        let (number, [.., nice, group]) = (u128::from_be_bytes(bytes), bytes.map(|it| it as i8));
        let group_nice = Some(group).filter(|&group| group != NO_GROUP);
        Self { pid: (number >> 16) as u32, started: (number >> 64) as u64, nice, group_nice }
    }
}

fn autogroup(pid: u32) -> String {
    format!("/proc/{pid}/autogroup")
}

const LINE: usize = 16;
const EXTENSION: &str = "weights";

/// A file with a line for each task whose weight may be changed. Dropping it removes the file.
pub struct Ledger {
    file: File,
    path: PathBuf,
    free: Vec<Line>,
    lines: u64,
}

#[derive(Debug)]
pub struct Line(u64);

impl Ledger {
    /// One gate's, beside the control socket.
    pub fn create(control_socket: &Path, port: u16) -> Result<Self> {
        let path = control_socket.with_added_extension(format!("{port}.{EXTENSION}"));
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { file, path, free: Vec::new(), lines: 0 })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn enter(&mut self, original: Original) -> io::Result<Line> {
        let line = self.free.pop().unwrap_or(Line(self.lines));
        self.lines = self.lines.max(line.0 + 1);
        self.file.write_all_at(&original.to_bytes(), line.0 * LINE as u64).map(|()| line)
    }

    pub fn strike(&mut self, line: Line) {
        // A line that stays only puts the same weight back again.
        let _ = self.file.write_all_at(&[0; LINE], line.0 * LINE as u64);
        self.free.push(line);
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let _ = restore(&self.file);
        let _ = fs::remove_file(&self.path);
    }
}

/// Puts back every weight in a ledger. One that fails does not hold up the others.
pub fn restore(ledger: &File) -> io::Result<()> {
    let mut bytes = vec![0; ledger.metadata()?.len() as usize];
    ledger.read_exact_at(&mut bytes, 0)?;
    let originals = bytes.as_chunks().0.iter().copied().map(Original::from_bytes);
    originals.filter(|it| it.pid != 0).map(|it| it.nicer_by(0)).fold(Ok(()), Result::and)
}

/// Restores and removes the ledgers that a daemon with this control socket has left.
pub fn recover(control_socket: &Path) -> Result<()> {
    let dir = std::path::absolute(control_socket)?.with_file_name("");
    let is_ledger = |path: &PathBuf| {
        path.extension().is_some_and(|it| it == EXTENSION)
            && path.with_extension("").file_stem() == control_socket.file_name()
    };
    let files = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    files.filter(is_ledger).try_for_each(|path| {
        let restored = File::open(&path).and_then(|file| restore(&file));
        (restored.and_then(|()| fs::remove_file(&path)))
            .with_context(|| format!("cannot restore the weights in {}", path.display()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_rounded_up_to_the_next_weight() {
        assert_eq!([1.0, 0.81, 0.79, 0.15, 0.001, 0.0].map(steps_for), [0, 0, 1, 8, 19, 19]);
    }

    #[test]
    fn a_line_holds_all_that_is_known_of_a_task() {
        for (nice, group_nice) in [(-20, None), (0, Some(0)), (19, Some(-5))] {
            let original = Original { pid: 4_194_304, started: u64::MAX - 1, nice, group_nice };
            assert_eq!(Original::from_bytes(original.to_bytes()), original);
        }
    }
}
