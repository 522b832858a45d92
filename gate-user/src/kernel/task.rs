//! Asks `/proc` about single threads.

use std::{
    fs,
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::FileExt,
    },
    sync::LazyLock,
};

use nix::{
    errno::Errno,
    libc,
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use procfs::{
    FromRead,
    process::{Schedstat, Stat, Status},
};

/// The programs report PIDs as the initial namespace numbers them, and its inode is fixed.
pub static SEES_HOST_PIDS: LazyLock<bool> = LazyLock::new(|| {
    fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link.as_os_str() == "pid:[4026531836]")
});

const POLLS: &[libc::c_long] = &[
    libc::SYS_ppoll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
];

/// A thread's own file: its process's would add up all of its threads.
fn path(pid: u32, name: &str) -> String {
    format!("/proc/{pid}/task/{pid}/{name}")
}

pub fn stat(pid: u32) -> Option<Stat> {
    Stat::from_file(path(pid, "stat")).ok()
}

/// Whether a backend has ended, or waits for something other than a CPU or a disk.
pub fn is_asleep(host_pid: u32) -> bool {
    *SEES_HOST_PIDS && stat(host_pid).is_none_or(|stat| !matches!(stat.state, 'R' | 'D'))
}

pub fn parent(pid: u32) -> Option<u32> {
    Some(stat(pid)?.ppid as u32)
}

/// Its first argument, which a server may have written over.
pub fn title(pid: u32) -> Option<String> {
    let arguments = fs::read(path(pid, "cmdline")).ok()?;
    Some(String::from_utf8_lossy(arguments.split(|&byte| byte == 0).next()?).into())
}

/// Whether it is asleep in a read of a Unix socket, or in a poll of nothing else.
pub fn waits_on_unix_socket(pid: u32) -> bool {
    let protocol = |fd| {
        rustix::fs::getxattr(
            path(pid, &format!("fd/{fd}")),
            "system.sockprotoname",
            &mut [MaybeUninit::uninit(); 32],
        )
        .is_ok_and(|(name, _)| name.starts_with(b"UNIX"))
    };
    awaited_descriptor(pid).is_some_and(protocol)
}

fn awaited_descriptor(pid: u32) -> Option<u64> {
    let call = fs::read_to_string(path(pid, "syscall")).ok()?;
    let mut words = call.split(' ');
    let number = words.next()?.parse().ok()?;
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (first, second) = (argument()?, argument()?);
    if number == libc::SYS_recvfrom {
        return Some(first);
    }
    let mut fd = [0; 4];
    let memory = (POLLS.contains(&number) && second == 1).then(|| fs::File::open(path(pid, "mem")));
    memory?.ok()?.read_exact_at(&mut fd, first).ok()?;
    Some(u32::from_ne_bytes(fd).into())
}

pub fn schedstat(pid: u32) -> Option<Schedstat> {
    Schedstat::from_file(path(pid, "schedstat")).ok()
}

/// A backend's PID as its own namespace numbers it.
pub fn own_pid(host_pid: u32) -> Option<u32> {
    Status::from_file(path(host_pid, "status")).ok()?.nspid?.last().map(|&pid| pid as u32)
}

/// Sends a backend the signal that cancels its statement.
pub fn interrupt(pid: u32) {
    // It fails only for a backend that has ended.
    let _ = kill(Pid::from_raw(pid as i32), Signal::SIGINT);
}

/// Sends a process `SIGUSR1`, if `is_meant` still holds once its PID cannot go to another.
pub fn poke(pid: u32, is_meant: impl FnOnce() -> bool) {
    // SAFETY: the call takes only numbers.
    let Ok(fd) = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }) else {
        return;
    };
    // SAFETY: the descriptor is new, so nobody else owns it.
    let process = unsafe { OwnedFd::from_raw_fd(fd as i32) };
    if is_meant() {
        // SAFETY: the one pointer may be null. It fails only for a process that has ended.
        unsafe {
            libc::syscall(
                libc::SYS_pidfd_send_signal,
                process.as_raw_fd(),
                libc::SIGUSR1,
                0usize,
                0,
            )
        };
    }
}
