//! What the server sends: replies give a connection's status and cost, and free its slot.

use aya_ebpf::{macros::cgroup_skb, programs::SkBuffContext};
use gate_common::{
    segment::Segment,
    wire::{Payload, Reader, Status},
};

use crate::{
    env::{Kernel, current_task, wake_daemon},
    socket::{PASS, Skb, Socket},
};

#[cgroup_skb(egress)]
pub fn egress(ctx: SkBuffContext) -> i32 {
    observe(&ctx);
    PASS
}

fn observe(ctx: &SkBuffContext) -> Option<()> {
    let socket = Socket::gated(ctx)?;
    let skb = Skb(ctx);
    let segment = Segment::parse(&skb).filter(|segment| segment.len > 0)?;
    let payload = Payload::of(&skb, &segment);
    let conn = match socket.conn() {
        Some(conn) => conn,
        None if Reader::default().read(&payload) == Status::Idle && socket.is_in_namespace() => {
            let conn = socket.new_conn()?;
            conn.adopt(&segment);
            conn
        }
        None => return None,
    };
    if conn.is_new(&segment) {
        let status = conn.reader.read(&payload);
        if conn.reply(&segment, status, current_task(), &Kernel::get()?) {
            wake_daemon();
        }
    }
    Some(())
}
