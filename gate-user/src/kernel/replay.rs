//! Puts a parked packet back. It crosses the firewall's output chain, and arrives on `lo`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage,
    route::{RouteAttribute, RouteMessage, RouteType},
};
use nix::libc;
use socket2::{Domain, Socket, Type};

pub use super::packet::Packet;
use super::{conntrack::Conntrack, netlink::Netlink};

/// The payloads to try in turn: whole, then for Ethernet's MTU, then for any.
const PIECES: [usize; 3] = [u16::MAX as usize, 1380, 400];
const RECHECK: Duration = Duration::from_millis(100);

pub struct Replayer {
    v4: Socket,
    /// A host may have no IPv6 at all.
    v6: Option<Socket>,
    conntrack: Option<Conntrack>,
    conntrack_checked: Option<Instant>,
    routes: Netlink,
    /// The address that was last found to be local, and when.
    local: Option<(IpAddr, Instant)>,
}

impl Replayer {
    /// Opens raw sockets in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let raw = |domain| {
            let socket =
                Socket::new(domain, Type::RAW.nonblocking(), Some(libc::IPPROTO_RAW.into()))?;
            // A replay is charged to this socket until the database has read it.
            nix::sys::socket::setsockopt(
                &socket,
                nix::sys::socket::sockopt::SndBufForce,
                &(64 << 20),
            )?;
            io::Result::Ok(socket)
        };
        let v4 = raw(Domain::IPV4).context("cannot open a raw socket")?;
        Ok(Self {
            v4,
            v6: raw(Domain::IPV6).ok(),
            conntrack: None,
            conntrack_checked: None,
            routes: Netlink::open(libc::NETLINK_ROUTE)?,
            local: None,
        })
    }

    /// `interface` is the one that the packet came in on. Success means sent, not delivered.
    pub fn replay(&mut self, mut packet: Packet, interface: u32, now: Instant) -> io::Result<()> {
        let mut to = SocketAddr::new(packet.server().ip(), 0);
        if let SocketAddr::V6(to) = &mut to
            && to.ip().is_unicast_link_local()
        {
            to.set_scope_id(interface);
        }
        if !self.is_local(to, now) {
            return Err(io::ErrorKind::AddrNotAvailable.into());
        }
        if let Some((client, server)) =
            self.conntrack(now).and_then(|c| c.original(packet.client(), packet.server()))
        {
            packet.readdress(client, server);
        }
        let socket = if to.is_ipv4() {
            &self.v4
        } else {
            self.v6.as_ref().ok_or(io::ErrorKind::Unsupported)?
        };
        for most in PIECES {
            let send = |piece: Vec<u8>| socket.send_to(&piece, &to.into()).map(drop);
            match packet.pieces(most).try_for_each(send) {
                Err(error) if error.raw_os_error() == Some(libc::EMSGSIZE) => {}
                result => return result,
            }
        }
        Err(io::Error::from_raw_os_error(libc::EMSGSIZE))
    }

    /// A replay must never leave the host, as it would for an address that has moved elsewhere.
    fn is_local(&mut self, to: SocketAddr, now: Instant) -> bool {
        let ip = to.ip();
        if self.local.is_some_and(|(known, at)| known == ip && now - at < RECHECK) {
            return true;
        }
        let (family, prefix_len, scope) = match to {
            SocketAddr::V4(_) => (AddressFamily::Inet, 32, 0),
            SocketAddr::V6(to) => (AddressFamily::Inet6, 128, to.scope_id()),
        };
        let mut question = RouteMessage::default();
        (question.header.address_family, question.header.destination_prefix_length) =
            (family, prefix_len);
        question.attributes =
            vec![RouteAttribute::Destination(ip.into()), RouteAttribute::Oif(scope)];
        let is_local = matches!(
            self.routes.ask(RouteNetlinkMessage::GetRoute(question)),
            Some(RouteNetlinkMessage::NewRoute(route)) if route.header.kind == RouteType::Local
        );
        self.local = is_local.then_some((ip, now));
        is_local
    }

    fn conntrack(&mut self, now: Instant) -> Option<&mut Conntrack> {
        if self.conntrack.is_none() && self.conntrack_checked.is_none_or(|at| now - at >= RECHECK) {
            self.conntrack_checked = Some(now);
            self.conntrack = Conntrack::is_in_use().then(Conntrack::open).and_then(Result::ok);
        }
        self.conntrack.as_mut()
    }
}
