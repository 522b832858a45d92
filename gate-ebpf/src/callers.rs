//! Counts new connections by their address, in observe mode too, for `top` and `why`.

use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::HashMap};
use gate_common::word::Word;

/// The daemon empties it each second. Addresses that find it full go uncounted, but a heavy one
/// is among the first to come.
const MAX_CALLERS: u32 = 1024;

#[map]
static CALLERS: HashMap<[u8; 16], [Word; 2]> = HashMap::with_max_entries(MAX_CALLERS, 0);

/// Each is a place in a caller's counts.
#[derive(Clone, Copy)]
pub enum Call {
    Offered,
    Shed,
}

pub fn count(address: &[u8; 16], call: Call) {
    let counts = CALLERS.get_ptr(address).or_else(|| {
        let _ = CALLERS.insert(address, <[Word; 2]>::default(), BPF_NOEXIST.into());
        CALLERS.get_ptr(address)
    });
    if let Some(counts) = counts {
        // SAFETY: the map's elements are never freed, and are made of atomics only.
        unsafe { (*counts)[call as usize].add(1) };
    }
}
