//! Copies a segment that has no slot to the daemon.

use aya_ebpf::{
    bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::bpf_skb_load_bytes,
};
use gate_common::{
    abi::{LARGEST_PACKET, Parked, Why},
    admit::{self, Env},
    origin::Origin,
    segment::{Fitness, Packet, Segment},
    stats::{FailOpen, opaque},
    table::Entry,
};

use crate::{
    env::Kernel,
    maps::EVENTS,
    socket::{DROP, PASS, Skb, Socket},
};

/// Makes a claimed record a waiter, or a holder over the limit if its segment cannot be parked.
pub fn wait(
    kernel: &Kernel,
    entry: &Entry,
    origin: Origin,
    why: Why,
    skb: &Skb,
    segment: &Segment,
) -> i32 {
    if !admit::must_wait(kernel, entry, origin) {
        return PASS;
    }
    let fitness = segment.fitness(skb);
    let can_wait = fitness == Fitness::Replayable
        && Socket::gated(skb.0).is_some_and(|socket| !socket.is_bound_to_device())
        && kernel.table().may_park(skb.size(), entry.record.since());
    let why = if can_wait { why } else { Why::Refuse };
    let (size, head) = (skb.size(), (origin, why));
    let parked = if !can_wait
        && (fitness == Fitness::Signed
            || !segment.is_syn()
            || !admit::must_refuse(kernel, entry, origin))
    {
        Err(FailOpen::Unreplayable)
    } else if size <= 256 {
        // The ring takes only sizes that the verifier knows.
        park::<256>(entry, head, skb)
    } else if size <= 4096 {
        park::<4096>(entry, head, skb)
    } else {
        park::<LARGEST_PACKET>(entry, head, skb)
    };
    let Err(reason) = parked else { return DROP };
    admit::overflow(kernel, entry, reason);
    PASS
}

#[repr(C)]
struct Event<const ROOM: usize> {
    head: Parked,
    packet: [u8; ROOM],
}

fn park<const ROOM: usize>(
    entry: &Entry,
    (origin, why): (Origin, Why),
    skb: &Skb,
) -> Result<(), FailOpen> {
    // Linux 6.1 learns no lower bound from `size != 0`, so it is `size - 1` that is bounded.
    let last = opaque((skb.size() as usize).wrapping_sub(1));
    if last >= ROOM {
        return Err(FailOpen::Unreplayable);
    }
    let size = last as u32 + 1;
    let mut event = EVENTS.reserve::<Event<ROOM>>(0).ok_or(FailOpen::RingFull)?;
    let (to, raw) = (event.as_mut_ptr(), skb.0.skb.skb);
    // SAFETY: `to` is the reserved event, with room for `size` bytes; `raw` is the context.
    let copied = unsafe {
        let interface = (*raw).ingress_ifindex;
        (*to).head = Parked { id: entry.id, origin, size: size as u16, why: why as u16, interface };
        bpf_skb_load_bytes(raw.cast(), 0, (&raw mut (*to).packet).cast(), size)
    };
    if copied != 0 {
        event.discard(0);
        return Err(FailOpen::Unreplayable);
    }
    let wake = admit::join_line(entry);
    event.submit(if wake { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into());
    Ok(())
}
