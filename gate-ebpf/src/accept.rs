//! A connection's first moments: its handshake ends, and the server accepts it.

use aya_ebpf::{
    bindings::BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB,
    helpers::bpf_get_socket_cookie,
    macros::{cgroup_sock_addr, sock_ops},
    programs::{SockAddrContext, SockOpsContext},
};
use gate_common::{
    admit::Env,
    headroom::Step,
    record::State,
    segment::{Seq, Tuple},
};

use crate::{
    env::Kernel,
    maps::{HANDSHAKES, port},
    origin,
    socket::{PASS, Socket, address},
    time_wait, turnover,
};

#[sock_ops]
pub fn established(ctx: SockOpsContext) -> u32 {
    crate::stack::zero();
    if ctx.op() == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB && ctx.local_port() == port() {
        establish(&ctx);
    }
    PASS as u32
}

/// Moves the newcomer's slot from its tuple to its socket.
fn establish(ctx: &SockOpsContext) -> Option<()> {
    let (raw, family) = (ctx.ops, ctx.family());
    // SAFETY: these are the fields of the program's context.
    let (socket, tuple, snd_nxt) = unsafe {
        let tuple = Tuple {
            client: address(family, &raw const (*raw).remote_ip4, &raw const (*raw).remote_ip6),
            server: address(family, &raw const (*raw).local_ip4, &raw const (*raw).local_ip6),
            client_port: u32::from_be(ctx.remote_port()),
        };
        (Socket::new((*raw).__bindgen_anon_2.sk)?, tuple, Seq((*raw).snd_nxt))
    };
    if !socket.is_in_namespace() {
        return None;
    }
    let kernel = Kernel::get()?;
    kernel.stats().handshakes_completed.add(1);
    // SAFETY: the value is copied at once.
    let handshake = unsafe { HANDSHAKES.get(tuple) }.copied();
    let known = handshake.and_then(|handshake| kernel.table().find(handshake.id));
    if known.is_some_and(|entry| entry.state() == State::Steered) {
        // The refuser's, when the daemon runs within the database's cgroup.
        return None;
    }
    let _ = HANDSHAKES.remove(tuple);
    time_wait::forget(&tuple);

    let origin = handshake.map_or_else(|| origin::by_address(tuple.client), |it| it.origin);
    socket.new_conn()?.establish(origin, snd_nxt, known, &kernel);
    // SAFETY: this is the program's context.
    let cookie = unsafe { bpf_get_socket_cookie(raw.cast()) };
    turnover::report(&kernel, Step::Opened, cookie, tuple.client, origin.class);
    Some(())
}

// `accept` has no hook of its own, but it asks for the peer's name on the server's behalf.
#[cgroup_sock_addr(getpeername4)]
pub fn accept4(ctx: SockAddrContext) -> i32 {
    crate::stack::zero();
    accept(&ctx);
    PASS
}

#[cgroup_sock_addr(getpeername6)]
pub fn accept6(ctx: SockAddrContext) -> i32 {
    crate::stack::zero();
    accept(&ctx);
    PASS
}

fn accept(ctx: &SockAddrContext) -> Option<()> {
    // SAFETY: this is the socket of the program's context.
    let socket = unsafe { Socket::new((*ctx.sock_addr).__bindgen_anon_1.sk) }?;
    socket.conn()?.accepted(&Kernel::get()?);
    Some(())
}
