//! What the server sends: replies give a connection's status, and free its slot.

use aya_ebpf::{macros::cgroup_skb, programs::SkBuffContext};
use gate_common::{
    admit::Env,
    wire::{Payload, Reader, Status, tls::Overhead},
};

use crate::{
    commands,
    env::{Kernel, announce_if_replica, sender, wake_daemon},
    origin,
    socket::{PASS, Skb, Socket},
    time_wait,
    tls::take_write,
};

#[cgroup_skb(egress)]
pub fn egress(ctx: SkBuffContext) -> i32 {
    crate::stack::zero();
    observe(&ctx);
    PASS
}

fn observe(ctx: &SkBuffContext) -> Option<()> {
    let socket = Socket::gated(ctx)?;
    let skb = Skb(ctx);
    let (segment, kernel) = (skb.segment()?, Kernel::get()?);
    if segment.is_fin() {
        time_wait::closing(socket, &kernel);
    }
    if segment.len == 0 {
        return None;
    }
    let (payload, sender) = (Payload::of(&skb, &segment), sender());
    let mut known = socket.conn();
    if known.as_mut().is_some_and(|conn| commands::answer(&kernel, conn, &skb, &segment)) {
        wake_daemon();
    }
    let (mut reader, writer) = match &known {
        Some(conn) if conn.is_new(&segment) => (conn.reader, conn.writer(sender)),
        Some(_) => return None,
        None => (Reader::default(), sender.pid),
    };
    let on_wire = kernel.table().protocol().read(&mut reader, &payload);
    let encrypted =
        if on_wire == Status::Other && segment.ends_write() { take_write(writer) } else { None };
    let status = encrypted.map_or(on_wire, |write| write.status);

    let conn = match known {
        Some(conn) => conn,
        None if socket.is_in_namespace() => {
            let conn = socket.new_conn()?;
            conn.adopt(origin::of_old(&skb, &segment.reply_tuple(&skb)?), &segment);
            conn
        }
        None => return None,
    };
    conn.reader = reader;
    if let Some(write) = encrypted.filter(|_| conn.tls.is_none()) {
        conn.tls = Overhead::of(segment.len, write.len);
    }
    let wake = conn.reply(&segment, status, sender, &kernel);
    announce_if_replica(conn, &kernel);
    wake.then(wake_daemon)
}
