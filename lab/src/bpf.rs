//! The few things that the lab asks of eBPF itself.

use std::{
    fs::File,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
    ptr,
};

use anyhow::{Context, Result, bail};
use libbpf_rs::{MapCore, MapFlags, MapHandle, libbpf_sys as sys};
use nix::errno::Errno;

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
        // Opening an object would keep it alive, so only the ids are walked.
        let (next_id, id): (unsafe extern "C" fn(u32, *mut u32) -> i32, _) = match self {
            Self::Program(id) => (sys::bpf_prog_get_next_id, id),
            Self::Map(id) => (sys::bpf_map_get_next_id, id),
            Self::Link(id) => (sys::bpf_link_get_next_id, id),
        };
        let mut next = 0;
        // SAFETY: `next` is valid for a write.
        match checked(unsafe { next_id(id - 1, &mut next) }) {
            Ok(_) => Ok(next == id),
            Err(Errno::ENOENT) => Ok(false),
            Err(error) => Err(error).context("cannot list the kernel's BPF objects"),
        }
    }
}

impl Gate {
    /// The first word of an element in one of the daemon's arrays. The index wraps around.
    pub fn word_in_array(&self, name: &str, index: u32) -> Result<u32> {
        for object in self.footprint()?.objects {
            let BpfObject::Map(id) = object else { continue };
            let map = MapHandle::from_map_id(id)?;
            if map.name() == name {
                let value =
                    map.lookup(&(index % map.max_entries()).to_ne_bytes(), MapFlags::ANY)?;
                let word = value.and_then(|it| it.first_chunk().copied());
                return word.map(u32::from_ne_bytes).context("the element has no word");
            }
        }
        bail!("the daemon has no map named {name}")
    }
}

/// What a cgroup's program allows the cgroups below it. The numbers are the kernel's flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allows {
    Nothing = 0,
    Override = 1,
    Multi = 2,
}

/// Gives `cgroup` an ingress program that passes everything, until it is removed with the lab.
pub fn attach_program(cgroup: &Path, allows: Allows) -> Result<()> {
    let (program, cgroup) = (empty_program()?, File::open(cgroup)?);
    let (hook, flags) = (sys::BPF_CGROUP_INET_INGRESS, allows as u32);
    // SAFETY: it takes no pointer.
    checked(unsafe { sys::bpf_prog_attach(program.as_raw_fd(), cgroup.as_raw_fd(), hook, flags) })?;
    Ok(())
}

/// The same program in both directions, for as long as the links are kept.
pub fn link_empty_program(cgroup: &Path) -> Result<[OwnedFd; 2]> {
    let (program, cgroup) = (empty_program()?, File::open(cgroup)?);
    // SAFETY: it takes no options, and gives a new descriptor.
    let link = |hook| unsafe {
        let link = sys::bpf_link_create(program.as_raw_fd(), cgroup.as_raw_fd(), hook, ptr::null());
        checked(link).map(|fd| OwnedFd::from_raw_fd(fd))
    };
    Ok([link(sys::BPF_CGROUP_INET_INGRESS)?, link(sys::BPF_CGROUP_INET_EGRESS)?])
}

fn empty_program() -> Result<OwnedFd> {
    /// `r0 = 1`, and `exit`.
    const CODE: [u64; 2] = [1 << 32 | 0xb7, 0x95];
    let (kind, none, code) = (sys::BPF_PROG_TYPE_CGROUP_SKB, c"".as_ptr(), CODE);
    // SAFETY: the name, the licence and the two instructions are only read. The descriptor is new.
    unsafe {
        let program =
            sys::bpf_prog_load(kind, none, none, code.as_ptr().cast(), 2, ptr::null_mut());
        Ok(OwnedFd::from_raw_fd(checked(program)?))
    }
}

fn checked(status: i32) -> nix::Result<i32> {
    if status < 0 { Err(Errno::from_raw(-status)) } else { Ok(status) }
}
