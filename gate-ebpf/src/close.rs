//! The server closes a connection. Until then its backend may be working, even for a client that
//! has gone. A connection that is never accepted has no close, and leaves by lease.

use aya_ebpf::{macros::cgroup_sock, programs::SockContext};

use crate::{
    env::{Kernel, announce_if_stream_ends, wake_daemon},
    socket::{PASS, Socket},
};

#[cgroup_sock(sock_release)]
pub fn close(ctx: SockContext) -> i32 {
    crate::stack::zero();
    release(&ctx);
    PASS
}

fn release(ctx: &SockContext) -> Option<()> {
    // SAFETY: the context is the socket.
    let conn = unsafe { Socket::new(ctx.sock) }?.conn()?;
    let kernel = Kernel::get()?;
    announce_if_stream_ends(conn, &kernel);
    conn.close(&kernel).then(wake_daemon)
}
