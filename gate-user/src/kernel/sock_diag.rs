//! Lists the TCP sockets on a port, in the calling thread's network namespace.

use std::net::SocketAddr;

use anyhow::Result;
use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP},
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags},
};
use nix::libc;

use super::netlink::Netlink;

/// The client and the server of each connection to a port that is in TIME_WAIT, or on its way there.
pub fn closing(port: u16) -> Result<Vec<[SocketAddr; 2]>> {
    let states =
        StateFlags::FIN_WAIT1 | StateFlags::FIN_WAIT2 | StateFlags::CLOSING | StateFlags::TIME_WAIT;
    Ok(sockets(port, states)?.iter().map(ends).collect())
}

pub fn sockets(port: u16, states: StateFlags) -> Result<Vec<InetResponse>> {
    let mut netlink = Netlink::open(libc::NETLINK_SOCK_DIAG)?;
    let mut found = Vec::new();
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let request = InetRequest {
            family,
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::empty(),
            states: states.clone(),
            socket_id: SocketId { source_port: port, ..socket_id },
        };
        for answer in netlink.dump(SockDiagMessage::InetRequest(request))? {
            if let SockDiagMessage::InetResponse(response) = answer {
                found.push(*response);
            }
        }
    }
    Ok(found)
}

/// The remote end, then the local one.
pub fn ends(response: &InetResponse) -> [SocketAddr; 2] {
    let id = &response.header.socket_id;
    [(id.destination_address, id.destination_port), (id.source_address, id.source_port)]
        .map(SocketAddr::from)
}
