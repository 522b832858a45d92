//! Follows Redis's commands: as they come, as they are read, and as they are answered.

use aya_ebpf::{bindings::bpf_sock, macros::btf_tracepoint, programs::BtfTracePointContext};
use gate_common::{
    admit::Env,
    commands::Commands,
    conn::Conn,
    segment::{Segment, halves},
    time::Nanos,
    wire::{Payload, Protocol, redis},
};

use crate::{
    env::{Kernel, in_database, sender},
    socket::{Skb, Socket},
    stack,
};

fn watched(kernel: &Kernel) -> Option<&Commands> {
    let table = kernel.table();
    (table.protocol() == Protocol::Redis && table.commands().is_watched()).then(|| table.commands())
}

/// The running task's CPU time, if it is the one that runs commands.
fn serving_cpu(kernel: &Kernel, now: Nanos) -> Option<Nanos> {
    let pid = sender().pid;
    let task = kernel.table().tasks().get(pid)?;
    kernel.table().commands().is_serving_thread(pid).then(|| task.cpu(now))
}

/// True if the request is to wait for its turn.
pub fn ask(kernel: &Kernel, socket: Socket, conn: &mut Conn, skb: &Skb, request: &Segment) -> bool {
    let Some(commands) = watched(kernel).filter(|it| it.is_new(&conn.dialogue, request)) else {
        return false;
    };
    let command = redis::Command::of(&Payload::of(skb, request));
    let place = commands.place_of(conn.client(), command.name, || halves(socket.tuple().client));
    commands.ask(&mut conn.dialogue, request, command, place, kernel.now())
}

/// True if the daemon must be woken.
pub fn answer(kernel: &Kernel, conn: &mut Conn, skb: &Skb, reply: &Segment) -> bool {
    // The rest of a long reply is sent from interrupts, which come in the middle of anything.
    if let Some(commands) = watched(kernel)
        && conn.dialogue.answer(reply, || redis::shows_a_mode(&Payload::of(skb, reply)))
    {
        let now = kernel.now();
        serving_cpu(kernel, now).inspect(|&cpu| commands.end(cpu, now));
    }
    conn.end_turn(reply, kernel)
}

/// Any task on the host has read from a TCP socket.
#[btf_tracepoint]
pub fn tcp_rcv_space_adjust(ctx: BtfTracePointContext) -> i32 {
    stack::zero();
    read(&ctx);
    0
}

fn read(ctx: &BtfTracePointContext) -> Option<()> {
    let kernel = Kernel::get()?;
    let commands = watched(&kernel).filter(|_| in_database())?;
    // SAFETY: the tracepoint's argument is a socket.
    let conn = unsafe { Socket::new(ctx.arg::<*const bpf_sock>(0).cast_mut()) }?.conn();
    let now = kernel.now();
    match (serving_cpu(&kernel, now), conn) {
        (Some(cpu), Some(conn)) => commands.begin(&mut conn.dialogue, cpu, now),
        (Some(cpu), None) => commands.end(cpu, now),
        (None, Some(_)) => _ = commands.foreign_reads.add(1),
        (None, None) => {}
    }
    Some(())
}
