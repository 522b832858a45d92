//! The server closes a connection. Until then its backend may be working, even for a client that
//! has gone. A connection that is never accepted has no close, and leaves by lease.

use aya_ebpf::{helpers::bpf_get_socket_cookie, macros::cgroup_sock, programs::SockContext};
use gate_common::{admit::Env, headroom::Step, origin::ClassId};

use crate::{
    env::{Kernel, announce_if_stream_ends, wake_daemon},
    socket::{PASS, Socket},
    turnover,
};

#[cgroup_sock(sock_release)]
pub fn close(ctx: SockContext) -> i32 {
    crate::stack::zero();
    release(&ctx);
    PASS
}

fn release(ctx: &SockContext) -> Option<()> {
    let kernel = Kernel::get()?;
    // SAFETY: the context is the socket.
    let (socket, cookie) =
        unsafe { (Socket::new(ctx.sock), bpf_get_socket_cookie(ctx.sock.cast())) };
    // A connection that is older than the gate may have no `Conn`, and no port any more.
    turnover::report(&kernel, Step::Closed, cookie, [0; 16], ClassId::default());
    let conn = socket?.conn()?;
    kernel.table().watermark().lower();
    announce_if_stream_ends(conn, &kernel);
    conn.close(&kernel).then(wake_daemon)
}
