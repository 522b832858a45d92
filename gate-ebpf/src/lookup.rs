//! Steers a shed connection to the refuser, and rejects those that it has no time for.

use aya_ebpf::{
    bindings::sk_action::{SK_DROP, SK_PASS},
    helpers::bpf_get_prandom_u32,
    macros::sk_lookup,
    programs::SkLookupContext,
};
use aya_log_ebpf::warn;
use gate_common::{
    abi::{REFUSER_V4, REFUSER_V6},
    admit::{self, Env},
    record::{RecordId, State},
    segment::Tuple,
    table::STEER_FOR,
};

use crate::{
    callers::{self, Call},
    env::Kernel,
    maps::{HANDSHAKES, REFUSERS, port},
    origin,
    socket::{AF_INET, address},
};

const IPPROTO_TCP: u32 = 6;

#[sk_lookup]
pub fn lookup(ctx: SkLookupContext) -> u32 {
    crate::stack::zero();
    steer(&ctx).unwrap_or(SK_PASS)
}

fn steer(ctx: &SkLookupContext) -> Option<u32> {
    let raw = ctx.lookup;
    // SAFETY: these are the fields of the program's context.
    let (family, tuple) = unsafe {
        if (*raw).local_port != port() || (*raw).protocol != IPPROTO_TCP {
            return None;
        }
        let family = (*raw).family;
        let tuple = Tuple {
            client: address(family, &raw const (*raw).remote_ip4, &raw const (*raw).remote_ip6),
            server: address(family, &raw const (*raw).local_ip4, &raw const (*raw).local_ip6),
            client_port: u16::from_be((*raw).remote_port).into(),
        };
        (family, tuple)
    };
    let kernel = Kernel::get()?;
    // SAFETY: the value is copied at once.
    let id = unsafe { HANDSHAKES.get(tuple) }.map_or(RecordId::NONE, |known| known.id);
    let Some(entry) = kernel.table().find(id) else {
        // TCP answers a SYN for which it finds no socket with a reset.
        return (id != RecordId::BYPASS && rejects(&kernel, &tuple.client)).then_some(SK_DROP);
    };
    let now = kernel.now();
    match entry.state() {
        // Ingress would not see this replay if the database had just stopped listening.
        State::Granted => drop(entry.shift(State::Holding)),
        // With SYN cookies the final ACK comes this way too, so a steered tuple stays steered.
        State::Shed | State::Steered
            if now.since(entry.record.since()) < STEER_FOR && !kernel.table().is_stale(now) =>
        {
            let refuser = if family == AF_INET { REFUSER_V4 } else { REFUSER_V6 };
            match REFUSERS.redirect_sk_lookup(ctx, refuser, 0) {
                Ok(()) if entry.state() == State::Shed && entry.shift(State::Steered) => {
                    kernel.stats().handshakes_begun.add(1);
                    callers::count(&tuple.client, Call::Shed);
                }
                Ok(()) => {}
                Err(error) => {
                    warn!(ctx, "a connection could not be steered to the refuser: error {}", error)
                }
            }
        }
        _ => {}
    }
    None
}

fn rejects(kernel: &Kernel, client: &[u8; 16]) -> bool {
    // SAFETY: the helper takes no arguments.
    let dice = || unsafe { bpf_get_prandom_u32() } as u16;
    let rejected = kernel.table().rejects().is_in_use()
        && admit::is_rejected(kernel, origin::by_address(*client), dice());
    if rejected {
        callers::count(client, Call::Offered);
        callers::count(client, Call::Shed);
    }
    rejected
}
