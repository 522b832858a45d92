//! The few things that the lab asks of the `bpf` system call itself.

use std::{
    fs::File,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result, bail};
use nix::{errno::Errno, libc, unistd::close};

use crate::gate::Gate;

/// By its id, which the kernel does not soon use again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BpfObject {
    Link(u32),
    Program(u32),
    Map(u32),
}

impl BpfObject {
    pub(crate) fn exists(self) -> Result<bool> {
        // Each kind has its own `BPF_*_GET_NEXT_ID`.
        let (command, id) = match self {
            Self::Program(id) => (11, id),
            Self::Map(id) => (12, id),
            Self::Link(id) => (31, id),
        };
        let mut after_and_next = [id - 1, 0];
        // SAFETY: these commands read the first word and write the second.
        match unsafe { bpf(command, &mut after_and_next) } {
            Ok(_) => Ok(after_and_next[1] == id),
            Err(Errno::ENOENT) => Ok(false),
            Err(error) => Err(error).context("cannot list the kernel's BPF objects"),
        }
    }
}

impl Gate {
    /// The first word of an element in one of the daemon's arrays. The index wraps around.
    pub fn word_in_array(&self, name: &str, index: u32) -> Result<u32> {
        for object in self.footprint()?.objects {
            if let BpfObject::Map(id) = object
                && let Some(word) = word_if_named(id, name, index)?
            {
                return Ok(word);
            }
        }
        bail!("the daemon has no map named {name}")
    }
}

fn word_if_named(id: u32, name: &str, index: u32) -> Result<Option<u32>> {
    const LOOK_UP: i32 = 1;
    const OPEN_MAP: i32 = 14;
    const GET_INFO: i32 = 15;

    // SAFETY: the field holds no address, and the new descriptor has no other owner.
    let map = unsafe { OwnedFd::from_raw_fd(bpf(OPEN_MAP, &mut [id])?) };
    let (fd, mut info) = (map.as_raw_fd() as u32, [0u32; 10]);
    let mut ask = [[fd, size_of_val(&info) as u32], halves(info.as_mut_ptr() as usize)].concat();
    // SAFETY: the kernel writes no more of `info` than the size that it is given.
    unsafe { bpf(GET_INFO, &mut ask) }?;
    let [_, _, _, value_size, entries, _, its_name @ ..] = info;
    if !its_name.map(u32::to_ne_bytes).concat().starts_with(name.as_bytes()) {
        return Ok(None);
    }
    let (key, mut value) = (index % entries, vec![0u32; value_size.div_ceil(4) as usize]);
    let mut ask =
        [[fd, 0], halves(&raw const key as usize), halves(value.as_mut_ptr() as usize)].concat();
    // SAFETY: an array's key is one word, and `value` has room for an element.
    unsafe { bpf(LOOK_UP, &mut ask) }?;
    Ok(Some(value[0]))
}

/// What a cgroup's program allows the cgroups below it. The numbers are the kernel's flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allows {
    Nothing = 0,
    Override = 1,
    Multi = 2,
}

/// Gives `cgroup` an ingress program that passes everything.
pub fn attach_program(cgroup: &Path, allows: Allows) -> Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const CGROUP_SKB: u32 = 8;
    const INGRESS: u32 = 0;
    /// `r0 = 1`, and `exit`.
    static CODE: [u64; 2] = [1 << 32 | 0xb7, 0x95];

    let (code, licence) = (halves(CODE.as_ptr() as usize), halves(c"".as_ptr() as usize));
    let mut load = [[CGROUP_SKB, CODE.len() as u32], code, licence].concat();
    // SAFETY: both addresses are of static data, which the kernel only reads.
    let program = unsafe { bpf(PROG_LOAD, &mut load) }?;
    let cgroup = File::open(cgroup)?;
    let mut attach = [cgroup.as_raw_fd() as u32, program as u32, INGRESS, allows as u32];
    // SAFETY: these fields hold no address.
    unsafe { bpf(PROG_ATTACH, &mut attach) }?;
    // The cgroup keeps the program, until it is removed with the lab.
    Ok(close(program)?)
}

fn halves(address: usize) -> [u32; 2] {
    [address as u32, (address >> 32) as u32]
}

/// `fields` is the start of a `bpf_attr`, and the kernel takes the rest as zeroes.
///
/// # Safety
/// `command` must not write past `fields`, and any address among them must be valid for it.
unsafe fn bpf(command: i32, fields: &mut [u32]) -> nix::Result<i32> {
    let size = size_of_val(fields);
    // SAFETY: the caller's promise.
    let status = unsafe { libc::syscall(libc::SYS_bpf, command, fields.as_mut_ptr(), size) };
    Errno::result(status as i32)
}
