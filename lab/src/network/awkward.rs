//! Networks that make it hard to park and replay, for tests and benchmarks alike.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    net::{TcpStream, UdpSocket},
};

use anyhow::Result;
use bytes::BytesMut;
use postgres_protocol::message::frontend;

use super::{Family, Hook};
use crate::{
    Lab,
    client::dialling::Dialling,
    postgres::{PORT, Shim},
    wait::{self, HANG},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awkward {
    /// Clients dial another port, and the address changes to one that they have no route to.
    Dnat,
    /// Clients dial another port.
    Redirect,
    /// A firewall lets the database be reached only from the wire.
    BlockedReplays,
    StrictRpFilter,
    SynCookies,
    /// 2% of the segments are lost, each way.
    Loss,
    /// See [`damage`]. It strikes 2%.
    Damage,
    /// Loopback's MTU is below the wire's.
    SmallMtu,
    ExtensionHeaders,
    /// Both ends speak MPTCP.
    Mptcp,
    FastOpen,
    /// Clients return from ports that the server has in TIME_WAIT. See [`come_back`].
    TimeWait,
    /// The listener is bound to the wire, and clients dial an address that is on loopback.
    BoundListener,
}

impl Awkward {
    pub const ALL: [(&str, Self); 13] = [
        ("dnat", Self::Dnat),
        ("redirect", Self::Redirect),
        ("blocked-replays", Self::BlockedReplays),
        ("rp-filter", Self::StrictRpFilter),
        ("syn-cookies", Self::SynCookies),
        ("loss", Self::Loss),
        ("damage", Self::Damage),
        ("small-mtu", Self::SmallMtu),
        ("extension-headers", Self::ExtensionHeaders),
        ("mptcp", Self::Mptcp),
        ("fast-open", Self::FastOpen),
        ("time-wait", Self::TimeWait),
        ("bound-listener", Self::BoundListener),
    ];

    /// Changes the lab's network for good. It may restart the database.
    pub fn set_up(self, lab: &mut Lab) -> Result<()> {
        let (server, client) = (lab.network.server.clone(), lab.network.client.clone());
        match self {
            Self::Dnat => {
                const INNER: &str = "198.51.100.1";
                server.run(&format!("ip address add {INNER}/32 dev lo"))?;
                translate(lab, &format!("dnat ip to {INNER}:{PORT}"))
            }
            Self::Redirect => translate(lab, &format!("redirect to :{PORT}")),
            Self::BlockedReplays => {
                server.add_rule(Hook::Input, &format!("iifname lo tcp dport {PORT} counter drop"))
            }
            Self::StrictRpFilter => {
                server.set("ipv4/conf/all/rp_filter", "1")?;
                // A packet from nowhere, so that the filter shows that it is on.
                const NOWHERE: &str = "203.0.113.1";
                client.run(&format!("ip address add {NOWHERE}/32 dev lo"))?;
                let to = lab.address;
                client.within(|| Ok(UdpSocket::bind((NOWHERE, 0))?.send_to(b"?", to).map(drop)?))
            }
            Self::SynCookies => server.set("ipv4/tcp_syncookies", "2"),
            Self::Loss => [server, client].iter().try_for_each(|host| {
                host.add_rule(Hook::Arrival, &format!("{} counter drop", some_segments(2)))
            }),
            Self::Damage => damage(lab, 2),
            // Any smaller, and loopback would lose IPv6.
            Self::SmallMtu => server.run("ip link set lo mtu 1280").map(drop),
            Self::ExtensionHeaders => {
                lab.use_family(Family::V6);
                server.add_rule(Hook::Arrival, "exthdr dst exists counter")?;
                lab.clients.dial(Dialling::ExtensionHeader)
            }
            Self::Mptcp => {
                lab.database.restart_with(Shim::Multipath)?;
                lab.clients.dial(Dialling::Multipath)
            }
            Self::FastOpen => {
                // For clients, for servers, and for listeners that do not ask for it.
                for host in [server, client] {
                    host.set("ipv4/tcp_fastopen", "0x403")?;
                }
                lab.database.restart()?;
                lab.clients.dial(Dialling::FastOpen)
            }
            // TIME_WAIT lasts a minute and serves one connection, so each load needs its own.
            Self::TimeWait => Ok(()),
            Self::BoundListener => {
                const FLOATING: &str = "192.0.2.200";
                server.run(&format!("ip address add {FLOATING}/32 dev lo"))?;
                lab.address.set_ip(FLOATING.parse()?);
                lab.database.restart_with(Shim::BoundToWire)
            }
        }
    }

    /// How often the kernel has seen this network's trouble. None where it keeps no count.
    pub fn occurrences(self, lab: &Lab) -> Result<Option<u64>> {
        let server = &lab.network.server;
        Ok(Some(match self {
            Self::Dnat
            | Self::Redirect
            | Self::BlockedReplays
            | Self::Loss
            | Self::ExtensionHeaders => server.counted_by_rules()?,
            Self::StrictRpFilter => server.counter("TcpExtIPReversePathFilter")?,
            Self::SynCookies => server.counter("TcpExtSyncookiesRecv")?,
            Self::Damage => server.counter("TcpInCsumErrors")?,
            Self::Mptcp => server.counter("MPTcpExtMPCapableACKRX")?,
            Self::FastOpen => server.counter("TcpExtTCPFastOpenPassive")?,
            Self::SmallMtu | Self::TimeWait | Self::BoundListener => return Ok(None),
        }))
    }
}

/// Picks from what comes over the wire, and so never a replay.
fn some_segments(percent: u32) -> String {
    format!("iifname eth0 meta l4proto tcp numgen random mod 100 lt {percent}")
}

/// Changes some of the clients' requests and SYNs on the wire, under their old checksum.
pub fn damage(lab: &Lab, percent: u32) -> Result<()> {
    // With offloads on, nothing computes a checksum and nothing checks one.
    lab.network.turn_offloads_off()?;
    // A write to raw bits leaves the checksum alone. These are the eighth letter of a query, and
    // a SYN's window.
    ["@th,352,8 set 0x21", "tcp flags syn @th,112,16 set 1"].iter().try_for_each(|change| {
        lab.network.server.add_rule(Hook::Arrival, &format!("{} {change}", some_segments(percent)))
    })
}

fn translate(lab: &mut Lab, translation: &str) -> Result<()> {
    const DIALLED: u16 = 6432;
    lab.address.set_port(DIALLED);
    lab.network.server.add_rule(Hook::Nat, &format!("tcp dport {DIALLED} counter {translation}"))
}

/// The next `connections` each come from a port whose last connection the server closed first.
pub fn come_back(lab: &Lab, connections: usize) -> Result<()> {
    let (server, mut cancel, mut ports) = (lab.address, BytesMut::new(), BTreeSet::new());
    // The server's whole answer to a cancel request is to close.
    frontend::cancel_request(0, 0, &mut cancel);
    // Even with no gate, about one close in 200 ends in a reset, so those are made up for.
    wait::until("the server has enough ports in TIME_WAIT", || {
        lab.network.client.within(|| {
            while ports.len() < connections {
                let mut stream = TcpStream::connect(server)?;
                stream.set_read_timeout(Some(HANG))?;
                stream.write_all(&cancel)?;
                io::copy(&mut stream, &mut io::sink())?;
                ports.insert(stream.local_addr()?.port());
            }
            Ok(())
        })?;
        let sockets = lab.network.server.run("ss --tcp --numeric state time-wait")?;
        let ends = BTreeSet::from_iter(sockets.split_whitespace());
        ports.retain(|port| ends.contains(&*format!("{}:{port}", lab.client_address())));
        Ok(ports.len() == connections)
    })?;
    lab.clients.dial(Dialling::FromPorts(Vec::from_iter(ports)))
}
