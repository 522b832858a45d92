//! The table, the clock and the running task, as the hooks see them.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::{bpf_get_current_task_btf, bpf_get_smp_processor_id, bpf_ktime_get_ns},
};
use gate_common::{
    abi::StreamEnd, admit::Env, backend::Sender, conn::Conn, origin::Origin, stats::Stats,
    table::Table, time::Nanos,
};

use crate::maps::{CGROUP, EVENTS, REWEIGH, TABLE, setting};

pub struct Kernel(&'static Table);

impl Kernel {
    pub fn get() -> Option<Self> {
        TABLE.get(0).map(Self)
    }
}

impl Env for Kernel {
    fn table(&self) -> &Table {
        self.0
    }

    fn stats(&self) -> &Stats {
        // SAFETY: the helper takes no arguments.
        self.0.stats(unsafe { bpf_get_smp_processor_id() })
    }

    fn now(&self) -> Nanos {
        // SAFETY: the helper takes no arguments.
        Nanos(unsafe { bpf_ktime_get_ns() })
    }

    /// If the ring is full, the daemon finds out within a tick.
    fn reweigh(&self, pid: u32) {
        if self.0.is_yielding() {
            let _ = REWEIGH.output::<u32>(pid, 0);
        }
    }
}

/// If the ring is full, the daemon has events to read and is awake already.
pub fn wake_daemon() {
    let _ = EVENTS.output::<u64>(0, BPF_RB_FORCE_WAKEUP.into());
}

pub fn announce_if_replica(conn: &mut Conn, kernel: &Kernel) {
    if conn.is_due_as_replica(kernel) {
        let _ = EVENTS.output::<Origin>(conn.origin(kernel.0), BPF_RB_NO_WAKEUP.into());
    }
}

pub fn announce_if_stream_ends(conn: &Conn, kernel: &Kernel) {
    if conn.is_replica() {
        let end = StreamEnd { origin: conn.origin(kernel.0), padding: 0 };
        let _ = EVENTS.output::<StreamEnd>(end, BPF_RB_FORCE_WAKEUP.into());
    }
}

/// Reads a field of a kernel structure.
///
/// # Safety
/// `base` must be a pointer that the verifier knows the type of, and a `T` must lie at `offset`.
pub unsafe fn field<T: Copy>(base: *const c_void, offset: u32) -> T {
    // SAFETY: the caller's promise. The kernel turns a load that faults into a zero.
    unsafe { base.byte_add(offset as usize).cast::<T>().read_volatile() }
}

/// # Safety
/// `task` must be a `task_struct` that the verifier knows as one.
pub unsafe fn pid_of(task: *const c_void) -> u32 {
    // SAFETY: the caller's promise, and the offset comes from the kernel's BTF.
    unsafe { field(task, setting(|s| &s.offsets.task_pid)) }
}

/// # Safety
/// As for [`pid_of`].
pub unsafe fn cpu_of(task: *const c_void) -> Nanos {
    // SAFETY: likewise.
    Nanos(unsafe { field(task, setting(|s| &s.offsets.task_cpu_time)) })
}

pub fn sender() -> Sender {
    // SAFETY: the helper returns a `task_struct`.
    unsafe {
        let task = bpf_get_current_task_btf().cast();
        Sender { pid: pid_of(task), cpu: cpu_of(task) }
    }
}

/// Whether the running task is one of the database's.
pub fn in_database() -> bool {
    CGROUP.current_task_under_cgroup(0).unwrap_or(false)
}
