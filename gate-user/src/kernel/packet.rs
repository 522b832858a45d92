//! A parked packet, made fit to be sent again.

use std::net::{IpAddr, SocketAddr};

use etherparse::{Ipv4Header, Ipv6ExtensionsSlice, Ipv6Header, TcpHeader, checksum::Sum16BitWords};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Ip {
    V4(Ipv4Header),
    V6(Ipv6Header),
}

/// An intact TCP segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    ip: Ip,
    tcp: TcpHeader,
    payload: Vec<u8>,
}

impl Packet {
    /// None if it is damaged. Ingress sees a segment before TCP has verified it, so a checksum that
    /// was simply computed anew would turn a damaged request into one that the database runs.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (ip, segment) = match bytes.first()? >> 4 {
            4 => Ipv4Header::from_slice(bytes).map(|(ip, rest)| (Ip::V4(ip), rest)).ok()?,
            _ => {
                let (ip, rest) = Ipv6Header::from_slice(bytes).ok()?;
                let (_, next_header, rest) =
                    Ipv6ExtensionsSlice::from_slice(ip.next_header, rest).ok()?;
                (Ip::V6(Ipv6Header { next_header, ..ip }), rest)
            }
        };
        let (tcp, payload) = TcpHeader::from_slice(segment).ok()?;
        let packet = Self { ip, tcp, payload: payload.to_vec() };

        let pseudo = packet.pseudo_header(segment.len());
        // Offload leaves only this seed in the field: the data never crossed a wire, or the
        // interface verified the pieces that it joined.
        let is_seed = packet.tcp.checksum == !pseudo.ones_complement().to_be();
        (is_seed || pseudo.add_slice(segment).ones_complement() == 0).then_some(packet)
    }

    fn pseudo_header(&self, segment_len: usize) -> Sum16BitWords {
        let sum =
            [self.client(), self.server()].iter().fold(Sum16BitWords::new(), |sum, address| {
                match address.ip() {
                    IpAddr::V4(ip) => sum.add_slice(&ip.octets()),
                    IpAddr::V6(ip) => sum.add_slice(&ip.octets()),
                }
            });
        sum.add_2bytes([0, 6]).add_4bytes((segment_len as u32).to_be_bytes())
    }

    fn addresses(&self) -> (IpAddr, IpAddr) {
        match &self.ip {
            Ip::V4(ip) => (ip.source.into(), ip.destination.into()),
            Ip::V6(ip) => (ip.source.into(), ip.destination.into()),
        }
    }

    pub fn client(&self) -> SocketAddr {
        SocketAddr::new(self.addresses().0, self.tcp.source_port)
    }

    pub fn server(&self) -> SocketAddr {
        SocketAddr::new(self.addresses().1, self.tcp.destination_port)
    }

    /// The SYN without its IP options and its data, which is all that the refuser needs.
    pub fn into_bare_syn(mut self) -> Self {
        if let Ip::V4(ip) = &mut self.ip {
            ip.options = Default::default();
        }
        Self { payload: Vec::new(), ..self }
    }

    /// What the client would have sent, had it closed in place of sending this.
    pub fn into_fin(mut self) -> Self {
        self.tcp.fin = true;
        Self { payload: Vec::new(), ..self }
    }

    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// Undoes address translation.
    pub fn readdress(&mut self, client: SocketAddr, server: SocketAddr) {
        match (&mut self.ip, client.ip(), server.ip()) {
            (Ip::V4(ip), IpAddr::V4(from), IpAddr::V4(to)) => {
                (ip.source, ip.destination) = (from.octets(), to.octets())
            }
            (Ip::V6(ip), IpAddr::V6(from), IpAddr::V6(to)) => {
                (ip.source, ip.destination) = (from.octets(), to.octets())
            }
            _ => return,
        }
        (self.tcp.source_port, self.tcp.destination_port) = (client.port(), server.port());
    }

    /// The packet on the wire, in pieces that carry at most `most` bytes each.
    pub fn pieces(&self, most: usize) -> impl Iterator<Item = Vec<u8>> {
        let starts = (0..self.payload.len().max(1)).step_by(most);
        starts.map(move |start| {
            self.piece(start, &self.payload[start..self.payload.len().min(start + most)])
        })
    }

    fn piece(&self, start: usize, payload: &[u8]) -> Vec<u8> {
        let mut tcp = self.tcp.clone();
        let segment_len = tcp.header_len() + payload.len();
        tcp.sequence_number = tcp.sequence_number.wrapping_add(start as u32);
        tcp.fin &= start + payload.len() == self.payload.len();
        tcp.checksum = 0;
        tcp.checksum = self
            .pseudo_header(segment_len)
            .add_slice(&tcp.to_bytes())
            .add_slice(payload)
            .ones_complement()
            .to_be();

        let mut bytes = Vec::with_capacity(Ipv4Header::MAX_LEN + segment_len);
        match self.ip.clone() {
            Ip::V4(mut ip) => {
                ip.total_len = (ip.header_len() + segment_len) as u16;
                ip.header_checksum = ip.calc_header_checksum();
                bytes.extend_from_slice(&ip.to_bytes());
            }
            Ip::V6(mut ip) => {
                ip.payload_length = segment_len as u16;
                bytes.extend_from_slice(&ip.to_bytes());
            }
        }
        bytes.extend_from_slice(&tcp.to_bytes());
        bytes.extend_from_slice(payload);
        bytes
    }
}

#[cfg(test)]
mod fuzz;

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilder, TcpOptionElement};

    use super::*;

    const QUERY: &[u8] = b"update accounts set balance = 1";

    fn wire(v6: bool, seq: u32, payload: &[u8]) -> Vec<u8> {
        let ip = if v6 {
            PacketBuilder::ipv6([0xfd; 16], [0xfc; 16], 64)
        } else {
            PacketBuilder::ipv4([10, 0, 0, 2], [10, 0, 0, 1], 64)
        };
        let mut bytes = Vec::new();
        let tcp = ip.tcp(40_000, 5432, seq, 502).ack(7).psh().ece();
        tcp.options(&[TcpOptionElement::Timestamp(1, 2)])
            .unwrap()
            .write(&mut bytes, payload)
            .unwrap();
        bytes
    }

    fn replayed(bytes: &[u8], most: usize) -> Option<Vec<Vec<u8>>> {
        Packet::parse(bytes).map(|packet| packet.pieces(most).collect())
    }

    #[test]
    fn a_valid_packet_is_replayed_unchanged() {
        for bytes in [wire(false, 1, QUERY), wire(true, 1, QUERY), wire(false, 1, b"")] {
            assert_eq!(replayed(&bytes, 1500), Some(vec![bytes]));
        }
    }

    #[test]
    fn the_offloads_seed_is_completed() {
        let valid = wire(false, 1, QUERY);
        let seed: u16 = 0x0a00 + 2 + 0x0a00 + 1 + 6 + (valid.len() as u16 - 20);
        let mut partial = valid.clone();
        partial[36..38].copy_from_slice(&seed.to_be_bytes());
        assert_eq!(replayed(&partial, 1500), Some(vec![valid]));
    }

    #[test]
    fn any_flipped_bit_in_the_segment_discards_it() {
        for (v6, tcp_at) in [(false, 20), (true, 40)] {
            let valid = wire(v6, 1, QUERY);
            for bit in 8 * tcp_at..8 * valid.len() {
                let mut damaged = valid.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(Packet::parse(&damaged), None, "bit {bit}");
            }
        }
    }

    #[test]
    fn pieces_carry_the_same_bytes_at_the_same_numbers() {
        let pieces = vec![wire(true, u32::MAX, &QUERY[..20]), wire(true, 19, &QUERY[20..])];
        assert_eq!(replayed(&wire(true, u32::MAX, QUERY), 20), Some(pieces));
    }

    #[test]
    fn only_the_last_piece_closes_the_stream() {
        let mut packet = Packet::parse(&wire(false, 1, QUERY)).unwrap();
        packet.tcp.fin = true;
        let fins = packet.pieces(20).map(|piece| Packet::parse(&piece).unwrap().tcp.fin);
        assert_eq!(Vec::from_iter(fins), [false, true]);
    }
}
