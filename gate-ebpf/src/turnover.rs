//! Tells the daemon of connections that come and go, so that it knows what each client holds.

use aya_ebpf::{bindings::BPF_RB_NO_WAKEUP, macros::map, maps::RingBuf};
use gate_common::{
    admit::Env,
    headroom::{RING_SIZE, Step, Turnover},
    origin::ClassId,
};

use crate::env::Kernel;

#[map]
static TURNOVER: RingBuf = RingBuf::with_byte_size(RING_SIZE, 0);

/// A daemon that finds the ring full knows that it has missed some, and counts afresh.
pub fn report(kernel: &Kernel, step: Step, cookie: u64, address: [u8; 16], class: ClassId) {
    if kernel.table().watermark().is_counting() {
        let event = Turnover::new(step, kernel.now(), cookie, address, class);
        let _ = TURNOVER.output::<Turnover>(event, BPF_RB_NO_WAKEUP.into());
    }
}
