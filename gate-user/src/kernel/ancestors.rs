//! Whether other people's eBPF programs, on a cgroup or above it, leave room for the gate's.

use std::{fs::File, os::fd::AsRawFd, path::Path};

use anyhow::{Context, Result, bail};
use libbpf_rs::libbpf_sys as sys;

use super::cgroup::Cgroup;

/// The nearest cgroup with a program on this hook decides. Attached with no flags, its program
/// forbids ours. With `BPF_F_ALLOW_OVERRIDE` ours would displace it, and it may be a firewall.
pub fn ensure_room(cgroup: &Cgroup, hook: sys::bpf_attach_type) -> Result<()> {
    for dir in cgroup.dir.ancestors().take_while(|dir| dir.join("cgroup.procs").exists()) {
        let trouble = match attach_flags(dir, hook)? {
            None => continue,
            Some(flags) if flags & sys::BPF_F_ALLOW_MULTI != 0 => break,
            Some(flags) if flags & sys::BPF_F_ALLOW_OVERRIDE != 0 => "the gate would displace",
            Some(_) => "the gate is shut out by",
        };
        bail!(
            "{trouble} an eBPF program of {}; attach that one with BPF_F_ALLOW_MULTI",
            dir.display()
        );
    }
    Ok(())
}

/// None if the cgroup has no program of its own on this hook, or the kernel will not tell.
fn attach_flags(dir: &Path, hook: sys::bpf_attach_type) -> Result<Option<u32>> {
    let cgroup = File::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
    let (mut flags, mut count, ids) = (0, 0, std::ptr::null_mut());
    // SAFETY: the two results are valid for writes, and with a count of zero no ids are written.
    let status =
        unsafe { sys::bpf_prog_query(cgroup.as_raw_fd(), hook, 0, &mut flags, ids, &mut count) };
    Ok((status == 0 && count > 0).then_some(flags))
}
