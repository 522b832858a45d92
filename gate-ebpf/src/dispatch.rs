//! One set of scheduler hooks for many gates. Each finds the gate whose task it is, and hands over
//! to that gate's own program. So a stranger's switch does not run every gate's.

use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::{Array, CgroupArray, ProgramArray},
    programs::BtfTracePointContext,
};
use gate_common::{abi::MAX_GATES, stats::opaque, task::TASKS, word::Word};

use crate::{env::pid_of, stack};

/// A gate has one number in all four.
#[map]
static MEMBERS: CgroupArray = CgroupArray::with_max_entries(MAX_GATES, 0);
#[map]
static SWITCHES: ProgramArray = ProgramArray::with_max_entries(MAX_GATES, 0);
#[map]
static WAKEUPS: ProgramArray = ProgramArray::with_max_entries(MAX_GATES, 0);
#[map]
static BIRTHS: ProgramArray = ProgramArray::with_max_entries(MAX_GATES, 0);

/// One more than the highest number that has been used.
#[map]
static MEMBER_COUNT: Array<u32> = Array::with_max_entries(1, 0);

/// By PID: the PID, and below it the number of its gate.
#[map]
static OWNERS: Array<Word> = Array::with_max_entries(TASKS as u32, 0);

/// A tail call to this number fails, and the program goes on.
const NOBODY: u32 = MAX_GATES;

fn owner_of(pid: u32) -> u32 {
    let word = OWNERS.get(pid % TASKS as u32).map_or(0, Word::get);
    if pid != 0 && word >> 32 == u64::from(pid) { word as u32 } else { NOBODY }
}

/// Gives a task to the gate of the running one. Returns that, or else the gate that has lost it.
fn adopt(pid: u32) -> u32 {
    let count = MEMBER_COUNT.get(0).map_or(0, |&count| count);
    // Linux 6.1 must see the constant bound, which the compiler would merge with the other.
    let mut gates = (0..MAX_GATES).take_while(|&gate| gate < opaque(count));
    let is_member = |&gate: &u32| MEMBERS.current_task_under_cgroup(gate) == Ok(true);
    let (before, now) = (owner_of(pid), opaque(gates.find(is_member).unwrap_or(NOBODY)));
    if before != now
        && let Some(owner) = OWNERS.get(pid % TASKS as u32)
    {
        owner.set(u64::from(pid) << 32 | u64::from(now));
    }
    if now == NOBODY { before } else { now }
}

#[btf_tracepoint]
pub fn dispatch_leaving(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    // SAFETY: the tracepoint's second argument is a task, and the programs are for this tracepoint.
    unsafe {
        let pid = pid_of(ctx.arg(1));
        SWITCHES.tail_call(&ctx, if pid == 0 { NOBODY } else { adopt(pid) });
    }
    0
}

/// A tail call does not return, so the task that comes needs a hook of its own.
#[btf_tracepoint]
pub fn dispatch_coming(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    // SAFETY: as above, and so is its third.
    unsafe {
        let gate = owner_of(pid_of(ctx.arg(2)));
        if gate != NOBODY && gate != owner_of(pid_of(ctx.arg(1))) {
            SWITCHES.tail_call(&ctx, gate);
        }
    }
    0
}

#[btf_tracepoint]
pub fn dispatch_wakeup(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    // SAFETY: the tracepoint's argument is a task, and the programs are for this tracepoint.
    unsafe { WAKEUPS.tail_call(&ctx, owner_of(pid_of(ctx.arg(0)))) };
    0
}

#[btf_tracepoint]
pub fn dispatch_birth(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    // SAFETY: as above.
    unsafe { BIRTHS.tail_call(&ctx, adopt(pid_of(ctx.arg(0)))) };
    0
}
