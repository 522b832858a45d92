//! Tries whether a replay gets through the firewall and NAT, without the server noticing.
//!
//! The trial is a SYN with a wrong checksum. It takes a replay's path as far as TCP, where a raw
//! socket sees it and TCP discards it.

use std::{
    io::Read,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use etherparse::PacketBuilder;
use nix::{ifaddrs::getifaddrs, libc, net::if_::InterfaceFlags};
use socket2::{Domain, Protocol, Socket, Type};

use super::discover::Listener;

const PATIENCE: Duration = Duration::from_millis(300);
/// The discard port, which no client has.
const FROM_PORT: u16 = 9;
const SEQUENCE: u32 = 0xdb3e_1a00;

pub fn try_replays(listeners: &[Listener]) -> Result<()> {
    for listener in listeners {
        let Some(ip) = address_for(listener.address.ip())? else { continue };
        let to = SocketAddr::new(ip, listener.address.port());
        ensure!(
            arrives(to)?,
            "a replay to {to} is lost; let the firewall accept TCP port {} on lo, from any address, in its output and input chains",
            to.port()
        );
    }
    Ok(())
}

/// For a listener on all addresses, one that other hosts would use, if this host has any.
fn address_for(bound: IpAddr) -> Result<Option<IpAddr>> {
    if !bound.is_unspecified() {
        return Ok(Some(bound.to_canonical()));
    }
    let up = getifaddrs()?.filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP));
    let addresses = up.filter_map(|interface| match bound {
        IpAddr::V4(_) => Some(IpAddr::from(interface.address?.as_sockaddr_in()?.ip())),
        IpAddr::V6(_) => Some(interface.address?.as_sockaddr_in6()?.ip())
            .filter(|ip| !ip.is_unicast_link_local())
            .map(IpAddr::from),
    });
    Ok(addresses.min_by_key(IpAddr::is_loopback))
}

fn arrives(to: SocketAddr) -> Result<bool> {
    let (ip, tcp_at) = match to.ip() {
        IpAddr::V4(ip) => (PacketBuilder::ipv4(ip.octets(), ip.octets(), 64), 20),
        IpAddr::V6(ip) => (PacketBuilder::ipv6(ip.octets(), ip.octets(), 64), 40),
    };
    let mut packet = Vec::new();
    ip.tcp(FROM_PORT, to.port(), SEQUENCE, 1024).syn().write(&mut packet, &[])?;
    packet[tcp_at + 16] ^= 0x55;

    let raw = |protocol: libc::c_int| {
        Socket::new(Domain::for_address(to), Type::RAW, Some(Protocol::from(protocol)))
    };
    let (mut receiver, local) = (raw(libc::IPPROTO_TCP)?, SocketAddr::new(to.ip(), 0).into());
    // So that it hears only this host talking to itself, and not a busy server's clients.
    receiver.connect(&local)?;
    receiver.set_read_timeout(Some(PATIENCE))?;
    if raw(libc::IPPROTO_RAW)?.send_to(&packet, &local).is_err() {
        return Ok(false);
    }
    // An IPv4 raw socket is given the IP header too.
    let (start, heard_at, mut heard) = (Instant::now(), if to.is_ipv4() { 20 } else { 0 }, [0; 28]);
    while start.elapsed() < PATIENCE && receiver.read(&mut heard).is_ok() {
        if heard[heard_at + 2..][..6] == packet[tcp_at + 2..][..6] {
            return Ok(true);
        }
    }
    Ok(false)
}
