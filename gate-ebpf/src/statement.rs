//! Makes PostgreSQL fail a statement, by sending its backend the signal of a cancel.
//!
//! Both probes run in the backend itself, so it cannot have moved on when the signal comes.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    helpers::{bpf_ktime_get_ns, bpf_loop, bpf_probe_read_user, bpf_send_signal_thread, generated},
    macros::{map, uprobe},
    maps::Array,
    programs::ProbeContext,
};
use gate_common::{
    admit::Env,
    backend::Sender,
    origin::Match,
    shape::{Hash, MAX_LENGTH, Scanner},
    statements::{BACKENDS, Clock, NAME_LENGTH, Request, StatementTable, application_rule},
    time::Nanos,
    word::Word,
};

use crate::{
    env::{Kernel, in_database, sender},
    stack,
};

const SIGINT: u32 = 2;

#[map]
static STATEMENTS: Array<StatementTable> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// A scan in progress. On the stack, the verifier would try to follow its every state.
#[repr(C)]
struct Scan {
    scanner: Scanner,
    /// The address of the next byte. Zero once the text has ended.
    next: u64,
    /// The aligned eight bytes around it, which cannot reach into another page.
    bytes: u64,
    tagged: Match,
}

/// One for each backend and not for each CPU, since a uprobe can be preempted.
#[map]
static SCANS: Array<Scan> = Array::with_max_entries(BACKENDS as u32, 0);

/// Zero if it cannot be read.
fn read<T: Default>(address: u64) -> T {
    // SAFETY: the helper fails on a bad address, and only integers are read.
    unsafe { bpf_probe_read_user(address as *const T) }.unwrap_or_default()
}

fn global<T: Default>(address: &Word) -> T {
    read(address.get())
}

fn now() -> Nanos {
    // SAFETY: the helper takes no arguments.
    Nanos(unsafe { bpf_ktime_get_ns() })
}

fn clock() -> Option<Clock> {
    let (kernel, Sender { pid, cpu }, now) = (Kernel::get()?, sender(), now());
    let waited = kernel.table().tasks().get(pid).map(|task| task.waited(now));
    Some(Clock { now, cpu, waited: waited.unwrap_or_default() })
}

fn cancel() {
    // SAFETY: the helper takes only a number.
    unsafe { bpf_send_signal_thread(SIGINT) };
}

/// The running task's place, if it serves a client of this gate's server. A uprobe is set on a
/// file, so it fires for every server that runs that file.
fn place(table: &StatementTable) -> Option<usize> {
    let server = &table.server;
    let is_ours = in_database()
        && global::<u64>(&server.server_start) == server.started.get()
        && global::<u64>(&server.client_port) != 0
        && global::<u8>(&server.is_walsender) == 0;
    is_ours.then(|| table.enrol(sender().pid, global(&server.backend_start)))?
}

/// `pgstat_report_activity(state, text)`, before each statement and after it.
#[uprobe]
pub fn report_activity(ctx: ProbeContext) -> u32 {
    stack::zero();
    judge(&ctx);
    0
}

fn judge(ctx: &ProbeContext) -> Option<()> {
    let table = STATEMENTS.get(0)?;
    let place = place(table)?;
    let backend = &table.backends.at(place).value;
    let (state, text) = (ctx.arg::<u32>(0)?, ctx.arg::<u64>(1)?);
    let clock = clock()?;
    if text == 0 {
        table.rest(backend, state, clock);
        return Some(());
    }
    let scan = scan(place as u32, text)?;
    let request = Request {
        state,
        shape: scan.scanner.id(),
        kind: scan.scanner.kind(),
        tagged: scan.tagged,
        application: application(table),
    };
    (!table.admit(backend, &request, clock)).then(cancel)
}

fn application(table: &StatementTable) -> Hash {
    let mut name = [0u64; NAME_LENGTH / 8];
    let address = global::<u64>(&table.server.application) as *const c_void;
    // SAFETY: the buffer is as long as the helper is told, and it fails on a bad address.
    unsafe {
        generated::bpf_probe_read_user_str(name.as_mut_ptr().cast(), NAME_LENGTH as u32, address)
    };
    application_rule(&name)
}

fn scan_at(place: u32) -> Option<&'static mut Scan> {
    // SAFETY: the element lives as long as the map, and only the backend with this place uses it.
    unsafe { SCANS.get_ptr_mut(place)?.as_mut() }
}

fn scan(mut place: u32, text: u64) -> Option<&'static Scan> {
    let (scanner, bytes) = (Scanner::default(), read(text & !7));
    *scan_at(place)? = Scan { scanner, next: text, bytes, tagged: Match::NONE };
    // SAFETY: the callback takes the place, which outlives the loop.
    unsafe { bpf_loop(MAX_LENGTH as u32, scan_byte as *mut c_void, (&raw mut place).cast(), 0) };
    let scan = scan_at(place)?;
    if scan.next != 0 {
        scan.scanner.cut();
    }
    Some(scan)
}

/// Returns 1 to end the loop.
extern "C" fn scan_byte(_round: u64, place: &u32) -> u64 {
    stack::zero();
    let (Some(scan), Some(table)) = (scan_at(*place), STATEMENTS.get(0)) else { return 1 };
    let offset = scan.next & 7;
    if offset == 0 {
        scan.bytes = read(scan.next);
    }
    let byte = (scan.bytes >> (8 * offset)) as u8;
    scan.next += 1;
    let tag = scan.scanner.feed(byte).tag;
    if tag != Hash(0) {
        scan.tagged = scan.tagged.min(table.label(tag).class);
    }
    if byte == 0 {
        scan.next = 0;
        return 1;
    }
    0
}

/// `procsignal_sigusr1_handler`. The daemon pokes a backend with that signal, which is harmless, to
/// have it look at its order. Within the executor and with nothing written, no commit is near.
#[uprobe]
pub fn poked(_: ProbeContext) -> u32 {
    stack::zero();
    if let Some(table) = STATEMENTS.get(0)
        && let Some(place) = place(table)
        && global::<u64>(&table.server.active_portal) != 0
        // SAFETY: as in `read`. Here, a failure must not pass for a zero.
        && unsafe { bpf_probe_read_user(table.server.written.get() as *const u64) } == Ok(0)
        && table.take_order(&table.backends.at(place).value, now())
    {
        cancel();
    }
    0
}
