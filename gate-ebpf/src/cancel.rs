//! Notices a cancel for a statement that is parked. PostgreSQL's all end in a SIGINT, whether they
//! came in plaintext, under TLS or from `pg_cancel_backend`, and only once the server has checked them.

use aya_ebpf::{
    bindings::BPF_RB_FORCE_WAKEUP, macros::btf_tracepoint, programs::BtfTracePointContext,
};
use gate_common::{abi::Cancel, admit::Env, record::State};

use crate::{
    env::{Kernel, pid_of},
    maps::EVENTS,
    stack,
};

const SIGINT: i32 = 2;

#[btf_tracepoint]
pub fn signal_generate(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    if ctx.arg::<i32>(0) == SIGINT {
        // SAFETY: the tracepoint's third argument is the task that gets the signal.
        announce(unsafe { pid_of(ctx.arg(2)) });
    }
    0
}

fn announce(pid: u32) -> Option<()> {
    let kernel = Kernel::get()?;
    let id = kernel.table().tasks().get(pid)?.record();
    kernel.table().find(id).filter(|entry| entry.state() == State::Waiting)?;
    EVENTS.output::<Cancel>(Cancel { id, pid }, BPF_RB_FORCE_WAKEUP.into()).ok()
}
