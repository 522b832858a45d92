//! Scheduler latency: how long the database's tasks are runnable but not running.
//!
//! These run for every task on the host, so they allocate nothing and read the clock only for the
//! database's own.

use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::Array,
    programs::BtfTracePointContext,
};
use gate_common::{conn::Env, time::Nanos};

use crate::{
    env::{Kernel, field, in_database},
    maps::setting,
};

const TASKS: u32 = 1 << 16;
const TASK_RUNNING: u32 = 0;

#[repr(C)]
struct Stamp {
    /// Zero unless the task belongs to the database.
    pid: u32,
    /// Zero unless it is waiting for a CPU.
    runnable_since: Nanos,
}

/// Indexed by PID. A collision loses one sample.
#[map]
static STAMPS: Array<Stamp> = Array::with_max_entries(TASKS, 0);

/// The PID of the task that is an argument of the tracepoint, and its place. None for the idle task.
fn task(ctx: &BtfTracePointContext, argument: usize) -> Option<(u32, &'static mut Stamp)> {
    // SAFETY: the argument is a `task_struct`, and the offset comes from the kernel's BTF.
    let pid: u32 = unsafe { field(ctx.arg(argument), setting(|s| &s.offsets.task_pid)) };
    // SAFETY: the element lives as long as the map, and a race on it only loses a sample.
    (pid != 0).then(|| Some((pid, unsafe { STAMPS.get_ptr_mut(pid % TASKS)?.as_mut() }?)))?
}

#[btf_tracepoint]
pub fn sched_switch(ctx: BtfTracePointContext) -> i32 {
    let Some(kernel) = Kernel::get() else { return 0 };
    let mut now = None;
    if let Some((pid, stamp)) = task(&ctx, 1) {
        if in_database() {
            let runnable = ctx.arg::<u8>(0) != 0 || ctx.arg::<u32>(3) == TASK_RUNNING;
            now = runnable.then(|| kernel.now());
            *stamp = Stamp { pid, runnable_since: now.unwrap_or_default() };
        } else if stamp.pid == pid {
            stamp.pid = 0;
        }
    }
    if let Some((pid, stamp)) = task(&ctx, 2)
        && stamp.pid == pid
        && stamp.runnable_since != Nanos(0)
    {
        let waited = now.unwrap_or_else(|| kernel.now()).since(stamp.runnable_since);
        stamp.runnable_since = Nanos(0);
        kernel.stats().sched_latency.record(waited);
    }
    0
}

#[btf_tracepoint]
pub fn sched_wakeup(ctx: BtfTracePointContext) -> i32 {
    if let Some((pid, stamp)) = task(&ctx, 0)
        && stamp.pid == pid
        && stamp.runnable_since == Nanos(0)
        && let Some(kernel) = Kernel::get()
    {
        stamp.runnable_since = kernel.now();
    }
    0
}

/// A new task is woken by its parent, and starts in its parent's cgroup.
#[btf_tracepoint]
pub fn sched_wakeup_new(ctx: BtfTracePointContext) -> i32 {
    if let Some((pid, stamp)) = task(&ctx, 0)
        && let Some(kernel) = Kernel::get()
    {
        if in_database() {
            *stamp = Stamp { pid, runnable_since: kernel.now() };
        } else if stamp.pid == pid {
            stamp.pid = 0;
        }
    }
    0
}
