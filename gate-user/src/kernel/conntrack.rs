//! Asks the kernel what a translated connection's addresses were before NAT.
//!
//! A replay with the translated ones would look like a new flow, and end in resets.

use std::{fs, io, net::SocketAddr};

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple},
};
use nix::libc;

use super::netlink::Netlink;

pub struct Conntrack(Netlink);

impl Conntrack {
    /// Whether the calling thread's namespace tracks any connection. Asking one that does not
    /// would load kernel modules for nothing.
    pub fn is_in_use() -> bool {
        fs::read("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count != b"0\n")
    }

    pub fn open() -> io::Result<Self> {
        Netlink::open(libc::NETLINK_NETFILTER).map(Self)
    }

    /// The client and the server as the client's own packets name them, if the flow is tracked.
    pub fn original(
        &mut self,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Option<(SocketAddr, SocketAddr)> {
        use NetfilterProtoFamily::{IPv4, IPv6};
        let header = NetfilterHeader::new(if client.is_ipv4() { IPv4 } else { IPv6 }, 0, 0);
        let replies = ConntrackAttribute::CtaTupleReply(tuple(server, client));
        let answer =
            self.0.ask(NetfilterMessage::new(header, ConntrackMessage::Get(vec![replies])))?;
        let NetfilterMessageInner::Conntrack(ConntrackMessage::New(flow)) = answer.inner else {
            return None;
        };
        let original = flow.iter().find_map(|attribute| match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => ends(tuple),
            _ => None,
        });
        // A flow that was first seen in the server's packets is on record backwards, and untranslated.
        original.filter(|&(from, _)| from != server)
    }
}

fn tuple(from: SocketAddr, to: SocketAddr) -> Vec<Tuple> {
    vec![
        Tuple::Ip(vec![IPTuple::SourceAddress(from.ip()), IPTuple::DestinationAddress(to.ip())]),
        Tuple::Proto(vec![
            ProtoTuple::Protocol(Protocol::Tcp),
            ProtoTuple::SourcePort(from.port()),
            ProtoTuple::DestinationPort(to.port()),
        ]),
    ]
}

/// The kernel writes a tuple in the order in which [`tuple`] does.
fn ends(tuple: &[Tuple]) -> Option<(SocketAddr, SocketAddr)> {
    let [Tuple::Ip(addresses), Tuple::Proto(ports), ..] = tuple else { return None };
    match (&addresses[..], &ports[..]) {
        (
            &[IPTuple::SourceAddress(from), IPTuple::DestinationAddress(to)],
            &[_, ProtoTuple::SourcePort(from_port), ProtoTuple::DestinationPort(to_port)],
        ) => Some(((from, from_port).into(), (to, to_port).into())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tuple_has_ends_only_if_it_has_addresses_and_ports() {
        for pair in [["192.0.2.1:40000", "192.0.2.2:5432"], ["[fd00::1]:1", "[fd00::2]:2"]] {
            let [from, to] = pair.map(|end| end.parse().unwrap());
            assert_eq!(ends(&tuple(from, to)), Some((from, to)));
            assert_eq!(ends(&tuple(from, to)[..1]), None);
        }
    }
}
