//! Lists sockets, in the calling thread's network namespace.

use std::net::SocketAddr;

use anyhow::Result;
use netlink_packet_core::Nla as _;
use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP},
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags},
    unix::{
        self, ShowFlags, UnixRequest,
        nlas::{Nla, UnixDiagName},
    },
};
use nix::{libc, unistd::Uid};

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

/// The users who have bound a Unix socket to this abstract name.
pub fn owners_of_abstract(name: &str) -> Result<Vec<Uid>> {
    // The crate lacks `UDIAG_SHOW_UID` and `UNIX_DIAG_UID`.
    const SHOW_UID: ShowFlags = ShowFlags::from_bits_retain(0x40);
    const UID: u16 = 7;
    let request = SockDiagMessage::UnixRequest(UnixRequest {
        state_flags: unix::StateFlags::from_bits_retain(u32::MAX),
        inode: 0,
        show_flags: ShowFlags::NAME | SHOW_UID,
        cookie: [0xff; 8],
    });
    let name = UnixDiagName::Abstract(name.into());
    let sockets = Netlink::open(libc::NETLINK_SOCK_DIAG)?.dump(request)?.into_iter();
    let attributes = sockets.flat_map(|answer| match answer {
        SockDiagMessage::UnixResponse(socket) if socket.name() == Some(&name) => socket.nlas,
        _ => Default::default(),
    });
    let owners = attributes.filter(|it: &Nla| it.kind() == UID).map(|attribute| {
        let mut uid = [0; 4];
        attribute.emit_value(&mut uid);
        Uid::from_raw(u32::from_ne_bytes(uid))
    });
    Ok(owners.collect())
}

/// The remote end, then the local one.
pub fn ends(response: &InetResponse) -> [SocketAddr; 2] {
    let id = &response.header.socket_id;
    [(id.destination_address, id.destination_port), (id.source_address, id.source_port)]
        .map(SocketAddr::from)
}
