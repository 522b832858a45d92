//! Reads a reply's status as the server hands it to OpenSSL, for egress to pick up.
//!
//! Only the status and the length are kept. The few bytes of plaintext that give the status stay
//! on this program's stack.

use aya_ebpf::{
    helpers::{bpf_get_current_pid_tgid, bpf_probe_read_user},
    macros::{map, uprobe},
    maps::Array,
    programs::ProbeContext,
};
use gate_common::{
    admit::Env,
    segment::Packet,
    wire::{MARGIN, Payload, Reader, Status},
};

use crate::env::{Kernel, in_database};

const BACKENDS: u32 = 1 << 16;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Write {
    pid: u32,
    pub len: u32,
    pub status: Status,
    reader: Reader,
}

/// Each backend's last write, indexed by PID. After a collision, one request passes uncounted.
#[map]
static WRITES: Array<Write> = Array::with_max_entries(BACKENDS, 0);

fn slot(pid: u32) -> Option<&'static mut Write> {
    // SAFETY: the element lives as long as the map, and starts as zeroes, which is a valid one.
    unsafe { WRITES.get_ptr_mut(pid % BACKENDS)?.as_mut() }
}

/// A backend's last write, if it said anything of note that has not been taken yet.
pub fn take_write(pid: u32) -> Option<Write> {
    let slot = slot(pid).filter(|slot| slot.pid == pid && slot.status != Status::Other)?;
    let write = *slot;
    slot.status = Status::Other;
    Some(write)
}

/// The server's memory from this address on.
struct Buffer(usize);

impl Packet for Buffer {
    fn size(&self) -> u32 {
        u32::MAX
    }

    fn read<const N: usize>(&self, at: u32) -> Option<[u8; N]> {
        // SAFETY: the helper fails on a bad address, and any bytes are a valid array.
        unsafe { bpf_probe_read_user((self.0 + at as usize) as *const [u8; N]) }.ok()
    }
}

/// `SSL_write(ssl, buffer, len)`. A uprobe is set on a file, so it fires for the whole host.
#[uprobe]
pub fn ssl_write(ctx: ProbeContext) -> u32 {
    crate::stack::zero();
    if in_database() {
        classify(&ctx);
    }
    0
}

fn classify(ctx: &ProbeContext) -> Option<()> {
    let (buffer, len) = (ctx.arg::<usize>(1)?, u32::try_from(ctx.arg::<i32>(2)?).ok()?);
    let pid = bpf_get_current_pid_tgid() as u32;
    let slot = slot(pid).filter(|_| len > 0)?;
    let mut reader = if slot.pid == pid { slot.reader } else { Reader::default() };
    let status = Kernel::get()?.table().protocol().read(
        &mut reader,
        &Payload { packet: &Buffer(buffer.wrapping_sub(MARGIN as usize)), at: MARGIN, len },
    );
    *slot = Write { pid, len, status, reader };
    Some(())
}
