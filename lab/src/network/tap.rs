//! Listens to the lab's IPv4 clients, and sends segments in their name.

use std::{
    collections::BTreeMap,
    io::{ErrorKind, Read},
    net::{IpAddr, SocketAddr},
};

use anyhow::{Result, bail};
use etherparse::{Ipv4Header, PacketBuilder, TcpHeader};
use nix::libc;
use socket2::{Domain, Socket};

use crate::Lab;

pub struct Tap {
    /// On the server's host, where a raw socket hears a segment even if ingress then drops it.
    receiver: Socket,
    /// On the clients' host.
    sender: Socket,
    client: [u8; 4],
    server: [u8; 4],
    port: u16,
}

/// A connection, as of its client's latest segment.
#[derive(Clone, Copy)]
pub struct Flow {
    port: u16,
    next: u32,
    ack: u32,
}

#[derive(Clone, Copy)]
pub enum Forgery<'a> {
    Data(&'a [u8]),
    Fin,
    Reset,
}

impl Tap {
    pub fn new(lab: &Lab) -> Result<Self> {
        let (IpAddr::V4(client), IpAddr::V4(server)) = (lab.client_address(), lab.address.ip())
        else {
            bail!("a tap speaks only IPv4");
        };
        let receiver = lab.network.server.raw_socket(Domain::IPV4, libc::IPPROTO_TCP)?;
        receiver.set_nonblocking(true)?;
        receiver.connect(&SocketAddr::from((client, 0)).into())?;
        receiver.set_recv_buffer_size(1 << 20)?;
        let sender = lab.network.client.raw_socket(Domain::IPV4, libc::IPPROTO_RAW)?;
        let (client, server, port) = (client.octets(), server.octets(), lab.address.port());
        Ok(Self { receiver, sender, client, server, port })
    }

    /// What has been heard since the last call, forgeries too, by the client's port.
    pub fn flows(&mut self) -> Result<BTreeMap<u16, Flow>> {
        let (mut flows, mut packet) = (BTreeMap::new(), vec![0; 1 << 16]);
        loop {
            let size = match self.receiver.read(&mut packet) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(flows),
                size => size?,
            };
            let (tcp, payload) = TcpHeader::from_slice(Ipv4Header::from_slice(&packet[..size])?.1)?;
            let next = tcp.sequence_number.wrapping_add(payload.len() as u32 + u32::from(tcp.syn));
            let port = tcp.source_port;
            flows.insert(port, Flow { port, next, ack: tcp.acknowledgment_number });
        }
    }

    /// Its sequence number is `off_by` from the one that the client would use next.
    pub fn forge(&self, flow: Flow, off_by: i32, forgery: Forgery) -> Result<()> {
        let tcp = PacketBuilder::ipv4(self.client, self.server, 64).tcp(
            flow.port,
            self.port,
            flow.next.wrapping_add_signed(off_by),
            u16::MAX,
        );
        let mut packet = Vec::new();
        match forgery {
            Forgery::Data(data) => tcp.ack(flow.ack).psh().write(&mut packet, data),
            Forgery::Fin => tcp.ack(flow.ack).fin().write(&mut packet, &[]),
            Forgery::Reset => tcp.rst().write(&mut packet, &[]),
        }?;
        self.sender.send_to(&packet, &SocketAddr::from((self.server, 0)).into())?;
        Ok(())
    }
}
