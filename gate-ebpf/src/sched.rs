//! Follows the database's tasks on and off the CPUs.
//!
//! These run for every task on the host, so they allocate nothing and read the clock only for the
//! database's own.

use core::ffi::c_void;

use aya_ebpf::{
    helpers::bpf_get_current_pid_tgid, macros::btf_tracepoint, programs::BtfTracePointContext,
};
use gate_common::{
    admit::Env,
    task::{Activity, Pause, Serves},
    time::Nanos,
};

use crate::{
    env::{Kernel, cpu_of, in_database, pid_of},
    maps::STARTS,
    stack,
};

const TASK_RUNNING: u32 = 0;
const TASK_UNINTERRUPTIBLE: u32 = 0x02;
const TASK_DEAD: u32 = 0x80;

/// An outsider that has run this long and still wants more would take whatever it is given.
const GREEDY_AFTER: Nanos = Nanos::millis(1);

#[btf_tracepoint]
pub fn sched_switch(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    let Some(kernel) = Kernel::get() else { return 0 };
    let (tasks, previous) = (kernel.table().tasks(), ctx.arg::<*const c_void>(1));
    // SAFETY: the tracepoint's second and third arguments are tasks.
    let (pid, next) = unsafe { (pid_of(previous), tasks.get(pid_of(ctx.arg(2)))) };
    let is_ours = pid != 0 && in_database();
    if !is_ours {
        tasks.get(pid).inspect(|task| task.forget());
        if next.is_none() {
            return 0;
        }
    }

    let (now, stats) = (kernel.now(), kernel.stats());
    let state = if ctx.arg::<u8>(0) != 0 { TASK_RUNNING } else { ctx.arg::<u32>(3) };
    if is_ours {
        // SAFETY: as above.
        leave(&kernel, pid, unsafe { cpu_of(previous) }, state, now);
        stats.displaced_at.set(if state == TASK_RUNNING { now.0 } else { 0 });
    } else if pid != 0 && state == TASK_RUNNING && stats.displaced_at.get() != 0 {
        let taken = now.since(Nanos(stats.displaced_at.get()));
        stats.neighbour_nanos.add(if taken >= GREEDY_AFTER { taken.0 } else { 0 });
    }
    if let Some(task) = next {
        stats.displaced_at.set(0);
        let was_ready = task.activity() == Activity::Ready;
        let waited = task.run(now);
        if was_ready {
            stats.sched_latency.record(waited);
        }
        if kernel.table().announces_starts() && task.is_unjudged() {
            let _ = STARTS.output::<u32>(task.pid(), 0);
        }
    }
    0
}

fn leave(kernel: &Kernel, pid: u32, cpu: Nanos, state: u32, now: Nanos) {
    let tasks = kernel.table().tasks();
    let task = tasks.get(pid).unwrap_or_else(|| tasks.enrol(pid, cpu));
    let why = match state {
        TASK_RUNNING => Pause::Preempted,
        _ if state & TASK_UNINTERRUPTIBLE != 0 => Pause::Disk,
        _ => Pause::Sleep,
    };
    tasks.stir(pid);
    if state & TASK_DEAD != 0 {
        task.forget();
    } else if task.pause(why, cpu, now) && (task.is_long() || task.is_lowered()) {
        kernel.reweigh(pid);
    }
}

#[btf_tracepoint]
pub fn sched_wakeup(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    // SAFETY: the tracepoint's argument is a task.
    let pid = unsafe { pid_of(ctx.arg(0)) };
    if let Some(kernel) = Kernel::get()
        && let Some(task) = kernel.table().tasks().get(pid)
    {
        let now = kernel.now();
        if let Some((stall, time)) = task.stall(now) {
            kernel.stats().stalled(stall, time, task.serves() == Serves::Client);
        }
        task.wake(now);
        kernel.table().tasks().stir(pid);
    }
    0
}

/// A new task is woken by its parent, and starts in its parent's cgroup, with its parent's weight.
#[btf_tracepoint]
pub fn sched_wakeup_new(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    let Some(kernel) = Kernel::get() else { return 0 };
    // SAFETY: the tracepoint's argument is a task.
    let (tasks, pid) = (kernel.table().tasks(), unsafe { pid_of(ctx.arg(0)) });
    if !in_database() {
        tasks.get(pid).inspect(|task| task.forget());
        return 0;
    }
    let task = tasks.enrol_new(pid);
    task.wake(kernel.now());
    tasks.stir(pid);
    let parent = bpf_get_current_pid_tgid() as u32;
    if tasks.get(parent).is_some_and(|parent| parent.is_lowered()) {
        task.inherit_from(parent);
        task.set_lowered(true);
        kernel.reweigh(pid);
    }
    0
}
