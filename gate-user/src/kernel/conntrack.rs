//! Asks the kernel what a translated connection's addresses were before NAT.
//!
//! A replay with the translated ones would look like a new flow, and end in resets.

use std::{
    fs,
    io::{self, Read},
    net::{IpAddr, SocketAddr},
};

use nix::libc;
use socket2::{Domain, Socket, Type};

const IPCTNL_MSG_CT_GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
/// Each of these three is followed by its twin for the destination.
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
/// A netlink header and a netfilter header.
const HEADERS: usize = 20;

pub struct Conntrack(Socket);

impl Conntrack {
    /// Whether the calling thread's namespace tracks any connection. Asking one that does not
    /// would load kernel modules for nothing.
    pub fn is_in_use() -> bool {
        fs::read("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count != b"0\n")
    }

    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(
            Domain::from(libc::AF_NETLINK),
            Type::RAW,
            Some(libc::NETLINK_NETFILTER.into()),
        )?;
        // The kernel answers within the call that asks.
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// The client and the server as the client's own packets name them, if the flow is tracked.
    pub fn original(
        &mut self,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Option<(SocketAddr, SocketAddr)> {
        let mut answer = [0; 1024];
        self.0.send(&question(server, client)).ok()?;
        let size = self.0.read(&mut answer).ok()?;
        if u16::from_ne_bytes([answer[4], answer[5]]) == libc::NLMSG_ERROR as u16 {
            return None;
        }
        let tuple = find(answer.get(HEADERS..size)?, CTA_TUPLE_ORIG)?;
        let (addresses, ports) = (find(tuple, CTA_TUPLE_IP)?, find(tuple, CTA_TUPLE_PROTO)?);
        let end = |side: u16| {
            let ip = match client {
                SocketAddr::V4(_) => {
                    IpAddr::from(*find(addresses, CTA_IP_V4_SRC + side)?.first_chunk::<4>()?)
                }
                SocketAddr::V6(_) => {
                    IpAddr::from(*find(addresses, CTA_IP_V6_SRC + side)?.first_chunk::<16>()?)
                }
            };
            Some(SocketAddr::new(
                ip,
                u16::from_be_bytes(*find(ports, CTA_PROTO_SRC_PORT + side)?.first_chunk()?),
            ))
        };
        Some((end(0)?, end(1)?))
    }
}

/// Asks for the flow whose replies go from `from` to `to`.
fn question(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let address = |side, end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => attribute(CTA_IP_V4_SRC + side, &ip.octets()),
        IpAddr::V6(ip) => attribute(CTA_IP_V6_SRC + side, &ip.octets()),
    };
    let port =
        |side, end: SocketAddr| attribute(CTA_PROTO_SRC_PORT + side, &end.port().to_be_bytes());
    let protocol = attribute(CTA_PROTO_NUM, &[libc::IPPROTO_TCP as u8]);
    let addresses = attribute(NESTED | CTA_TUPLE_IP, &[address(0, from), address(1, to)].concat());
    let ports =
        attribute(NESTED | CTA_TUPLE_PROTO, &[protocol, port(0, from), port(1, to)].concat());
    let tuple = attribute(NESTED | CTA_TUPLE_REPLY, &[addresses, ports].concat());

    let family = if from.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let size = ((HEADERS + tuple.len()) as u32).to_ne_bytes();
    let flags = (libc::NLM_F_REQUEST as u16).to_ne_bytes();
    [&size[..], &IPCTNL_MSG_CT_GET.to_ne_bytes(), &flags, &[0; 8], &[family as u8, 0, 0, 0], &tuple]
        .concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn find(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut attributes = netlink_packet_core::NlasIterator::new(attributes).map_while(Result::ok);
    let found = attributes.find(|attribute| attribute.kind() == kind)?;
    let size = found.length().into();
    found.into_inner().get(4..size)
}
