//! SYNs that never complete, from the clients' host to the lab's database.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use etherparse::{Ipv4Header, Ipv6Header, PacketBuilder};
use nix::libc::IPPROTO_RAW;
use socket2::{Domain, Socket};

use crate::{
    Lab,
    network::{Family, Host},
    place::Place,
    postgres::PORT,
};

/// Addresses of the lab's subnets that no host has.
const UNUSED_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 200);
const UNUSED_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 1, 0);

const FIRST_PORT: u16 = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Sources {
    /// One IPv4 address, and each of its ports in turn.
    One,
    /// Each of 65,536 IPv6 addresses in turn.
    Many,
}

pub struct Flood {
    host: Host,
    place: Place,
    socket: Socket,
    server: SocketAddr,
    /// Made ahead, since making a packet takes longer than sending it.
    packets: Vec<Vec<u8>>,
    sent: usize,
}

impl Flood {
    /// After `distinct` SYNs the tuples come round again, with new sequence numbers.
    pub fn new(lab: &Lab, sources: Sources, distinct: u16) -> Result<Self> {
        let (family, unused) = match sources {
            Sources::One => (Family::V4, format!("{UNUSED_V4}/32")),
            Sources::Many => (Family::V6, format!("{UNUSED_V6}/112")),
        };
        // The clients' host discards the answers. Without a route, the server would look for each
        // address, and fill the table of neighbours that all of the machine's namespaces share.
        let sink = lab.network.client.address(family);
        lab.network.server.run(&format!("ip route replace {unused} via {sink}"))?;
        let server = SocketAddr::new(lab.network.server.address(family), 0);
        // A new link takes seconds to find its IPv6 neighbours, and the sender would wait for that.
        let link = lab.network.server.run("ip -brief link show eth0")?;
        let hardware =
            link.split_whitespace().nth(2).context("the server's link has no address")?;
        let neighbour = format!("{} lladdr {hardware} dev eth0", server.ip());
        lab.network.client.run(&format!("ip neighbour replace {neighbour}"))?;
        let socket = lab.network.client.raw_socket(Domain::for_address(server), IPPROTO_RAW)?;
        let packets = (0..distinct).map(|number| syn(server, number));
        let packets = packets.collect::<Result<_>>()?;
        Ok(Self {
            host: lab.network.client.clone(),
            place: lab.client.clone(),
            socket,
            server,
            packets,
            sent: 0,
        })
    }

    pub fn send(&mut self, count: usize) -> Result<()> {
        let end = self.sent + count;
        self.send_while(|sent| sent < end)
    }

    /// Sends as fast as it can while `meanwhile` runs again and again. Returns how many it sent.
    pub fn run(
        &mut self,
        span: Duration,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<usize> {
        let (start, before) = (Instant::now(), self.sent);
        thread::scope(|scope| {
            let sender = scope.spawn(|| self.send_while(|_| start.elapsed() < span));
            while !sender.is_finished() {
                meanwhile()?;
            }
            sender.join().map_err(|_| anyhow!("the sender panicked"))?
        })?;
        Ok(self.sent - before)
    }

    fn send_while(&mut self, goes_on: impl Fn(usize) -> bool + Send) -> Result<()> {
        let server = self.server.into();
        // The kernel receives a packet on the CPU that sent it, which must not be the database's.
        let host = self.host.clone();
        host.within(move || {
            self.place.enter()?;
            while goes_on(self.sent) {
                let turn = self.sent % self.packets.len();
                self.socket.send_to(&self.packets[turn], &server)?;
                renumber(&mut self.packets[turn], self.server);
                self.sent += 1;
            }
            Ok(())
        })
    }
}

fn syn(server: SocketAddr, number: u16) -> Result<Vec<u8>> {
    let (ip, port) = match server {
        SocketAddr::V4(server) => (
            PacketBuilder::ipv4(UNUSED_V4.octets(), server.ip().octets(), 64),
            FIRST_PORT.saturating_add(number),
        ),
        SocketAddr::V6(server) => {
            let source = Ipv6Addr::from(u128::from(UNUSED_V6) + u128::from(number));
            (PacketBuilder::ipv6(source.octets(), server.ip().octets(), 64), FIRST_PORT)
        }
    };
    let mut packet = Vec::new();
    ip.tcp(port, PORT, fastrand::u32(..), u16::MAX).syn().write(&mut packet, &[])?;
    Ok(packet)
}

/// Makes a SYN a new attempt and not a retransmission. Swapping the halves of its sequence number
/// leaves the checksum right.
fn renumber(packet: &mut [u8], server: SocketAddr) {
    let tcp = if server.is_ipv4() { Ipv4Header::MIN_LEN } else { Ipv6Header::LEN };
    packet[tcp + 4..tcp + 8].rotate_left(2);
}
