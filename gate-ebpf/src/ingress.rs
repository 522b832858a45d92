//! What clients send: SYNs and requests take a slot or are parked.

use aya_ebpf::{macros::cgroup_skb, programs::SkBuffContext};
use gate_common::{
    abi::{Handshake, Why},
    admit::{self, Env},
    conn::Action,
    headroom::Step,
    record::{RecordId, State},
    segment::Segment,
    stats::FailOpen,
};

use crate::{
    callers::{self, Call},
    commands,
    env::{Kernel, announce_if_replica, announce_if_stream_ends, wake_daemon},
    maps::HANDSHAKES,
    origin,
    park::wait,
    socket::{DROP, PASS, Skb, Socket},
    time_wait, turnover,
};

#[cgroup_skb(ingress)]
pub fn ingress(ctx: SkBuffContext) -> i32 {
    crate::stack::zero();
    judge(&ctx).unwrap_or(PASS)
}

fn judge(ctx: &SkBuffContext) -> Option<i32> {
    let socket = Socket::gated(ctx)?;
    let skb = Skb(ctx);
    let segment = skb.segment()?;
    if !socket.is_listener() {
        return request(socket, &skb, &segment);
    }
    if !(segment.is_syn() || segment.is_reset()) || !socket.is_in_namespace() {
        return None;
    }
    let kernel = Kernel::get()?;
    let verdict = handshake(&kernel, &skb, &segment);
    if segment.is_reset() {
        kernel.stats().handshakes_reset.add(1);
    } else if verdict != Some(DROP) && socket.has_room_to_accept() {
        kernel.stats().handshakes_begun.add(1);
    }
    verdict
}

fn handshake(kernel: &Kernel, skb: &Skb, segment: &Segment) -> Option<i32> {
    let tuple = segment.tuple(skb)?;
    // SAFETY: the value is copied at once, and a reused element gives an id that fails to match.
    let known = unsafe { HANDSHAKES.get(tuple) }.map_or(RecordId::NONE, |known| known.id);
    if known == RecordId::BYPASS {
        return None;
    }
    if let Some(entry) = kernel.table().find(known) {
        if segment.is_syn() && entry.record.syn_seq.get() == u64::from(segment.seq.0) {
            return admit::is_still_parked(kernel, &entry).then_some(DROP);
        }
        // The client gave up: it resets the handshake, or has used its port again.
        let follows_syn = u64::from(segment.seq.0.wrapping_sub(1)) == entry.record.syn_seq.get();
        if (segment.is_syn() || follows_syn) && admit::withdraw(kernel, &entry) {
            wake_daemon();
        }
    }
    if !segment.is_syn() {
        return None;
    }

    callers::count(&tuple.client, Call::Offered);
    let origin = origin::of_syn(skb, segment, &tuple);
    let entry = admit::offer(kernel, origin, segment.seq)?;
    if HANDSHAKES.insert(tuple, Handshake { id: entry.id, origin }, 0).is_err() {
        kernel.stats().failed_open(FailOpen::TableFull);
        entry.shift(State::Free);
        return None;
    }
    if admit::take_newcomers_slot(kernel, &entry, origin) {
        kernel.table().watermark().raise();
        turnover::report(kernel, Step::Dialled, 0, tuple.client, origin.class);
        return None;
    }
    if time_wait::is_reused(tuple, entry.record.since()) {
        admit::overflow(kernel, &entry, FailOpen::TimeWait);
        return None;
    }
    Some(wait(kernel, &entry, origin, Why::NoSlot, skb, segment))
}

fn request(socket: Socket, skb: &Skb, segment: &Segment) -> Option<i32> {
    let hangs_up = segment.hangs_up(skb);
    if segment.len == 0 && !hangs_up {
        return None;
    }
    let (conn, kernel) = (socket.conn()?, Kernel::get()?);
    if hangs_up {
        conn.hang_up(segment, &kernel);
        announce_if_stream_ends(conn, &kernel);
    }
    if segment.len == 0 {
        return None;
    }
    conn.follow_classes(kernel.table(), |was| origin::again(skb, segment, was, kernel.table()));
    let takes_turns = commands::ask(&kernel, socket, conn, skb, segment);
    let action = match conn.receive(segment, skb, &kernel) {
        Action::Pass if takes_turns => conn.hold_command(segment, &kernel),
        action => action,
    };
    announce_if_replica(conn, &kernel);
    if matches!(action, Action::Pass | Action::Drop) {
        return (action == Action::Drop).then_some(DROP);
    }
    let (entry, origin) = (conn.claim(&kernel)?, conn.origin(kernel.table()));
    let why = action.take_slot(&entry, origin, &kernel).err()?;
    Some(wait(&kernel, &entry, origin, why, skb, segment))
}
