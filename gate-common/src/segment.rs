//! Reads what the gate needs from a packet's IP and TCP headers.

/// A packet, from its IP header on.
pub trait Packet {
    fn size(&self) -> u32;
    fn read<const N: usize>(&self, at: u32) -> Option<[u8; N]>;

    /// A replay comes in on `lo`.
    fn may_be_replay(&self) -> bool {
        true
    }
}

impl Packet for [u8] {
    fn size(&self) -> u32 {
        self.len() as u32
    }

    fn read<const N: usize>(&self, at: u32) -> Option<[u8; N]> {
        self.get(at as usize..)?.first_chunk().copied()
    }
}

/// A TCP sequence number. They wrap, so they have no order, only a distance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Seq(pub u32);

impl Seq {
    pub fn is_after(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) as i32 > 0
    }
}

/// Names a connection to the gate's port before it has a socket. IPv4 addresses are mapped to IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(4))]
pub struct Tuple {
    pub client: [u8; 16],
    pub server: [u8; 16],
    pub client_port: u32,
}

/// An IPv4 address as a dual-stack socket shows it.
pub fn mapped([a, b, c, d]: [u8; 4]) -> [u8; 16] {
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d]
}

/// An address as two numbers. A `u128` would align its stack slot to 16, which crashes LLVM for BPF.
pub fn halves(address: [u8; 16]) -> [u64; 2] {
    let [a, b, c, d, e, f, g, h, low @ ..] = address;
    [[a, b, c, d, e, f, g, h], low].map(u64::from_be_bytes)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    pub seq: Seq,
    pub ack: Seq,
    /// The length of the payload, and where it starts in the packet.
    pub len: u32,
    pub payload_at: u32,
    pub(crate) tcp_at: u32,
    pub(crate) flags: u8,
}

pub(crate) const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const URG: u8 = 0x20;
const TCP: u8 = 6;
const IPV4_HEADER: u32 = 20;
const IPV6_HEADER: u32 = 40;

/// Where TCP begins in an IPv6 packet.
fn skip_extensions(packet: &(impl Packet + ?Sized), mut next: u8) -> Option<u32> {
    let mut at = IPV6_HEADER;
    // Hop-by-hop options, routing, and destination options before and after that.
    for _ in 0..4 {
        if !matches!(next, 0 | 43 | 60) {
            break;
        }
        let [following, length] = packet.read(at)?;
        (next, at) = (following, at + 8 * (1 + u32::from(length)));
    }
    (next == TCP).then_some(at)
}

impl Segment {
    /// One that no packet stands behind, for tests and simulations.
    pub fn data(seq: Seq, ack: Seq, len: u32) -> Self {
        Self { seq, ack, len, ..Self::default() }
    }

    /// None for anything but TCP.
    pub fn parse(packet: &(impl Packet + ?Sized)) -> Option<Self> {
        let ip = packet.read::<10>(0)?;
        let tcp_at = match ip[0] >> 4 {
            4 if ip[9] == TCP => u32::from(ip[0] & 0xf) * 4,
            6 => skip_extensions(packet, ip[6])?,
            _ => return None,
        };
        let tcp = packet.read::<10>(tcp_at + 4)?;
        let payload_at = tcp_at + u32::from(tcp[8] >> 4) * 4;
        Some(Self {
            seq: Seq(u32::from_be_bytes([tcp[0], tcp[1], tcp[2], tcp[3]])),
            ack: Seq(u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]])),
            len: packet.size().checked_sub(payload_at)?,
            payload_at,
            tcp_at,
            flags: tcp[9],
        })
    }

    pub fn is_syn(&self) -> bool {
        self.flags & (SYN | ACK | RST | FIN) == SYN
    }

    pub fn is_reset(&self) -> bool {
        self.flags & RST != 0
    }

    pub fn is_fin(&self) -> bool {
        self.flags & FIN != 0
    }

    /// Whether its sender has closed. MPTCP says so in an option, behind the timestamps, and sends
    /// its FIN only once the server has closed too.
    pub fn hangs_up(&self, packet: &(impl Packet + ?Sized)) -> bool {
        let at = self.tcp_at + 32;
        let is_data_fin = |[kind, _, subtype, flags]: [u8; 4]| {
            kind == 30 && subtype >> 4 == 2 && flags & 0x10 != 0
        };
        self.flags & (FIN | RST) != 0
            || (at < self.payload_at && packet.read(at).is_some_and(is_data_fin))
    }

    /// Whether it carries the last byte of one of the sender's writes.
    pub fn ends_write(&self) -> bool {
        self.flags & PSH != 0
    }

    /// The sequence number after the payload.
    pub fn end(&self) -> Seq {
        Seq(self.seq.0.wrapping_add(self.len))
    }

    pub fn covers(&self, byte: Seq) -> bool {
        byte.0.wrapping_sub(self.seq.0) < self.len
    }

    /// The tuple of a segment that the server sent.
    pub fn reply_tuple(&self, packet: &(impl Packet + ?Sized)) -> Option<Tuple> {
        let Tuple { client: server, server: client, .. } = self.tuple(packet)?;
        Some(Tuple {
            client,
            server,
            client_port: u16::from_be_bytes(packet.read(self.tcp_at + 2)?).into(),
        })
    }

    /// The tuple of a segment that a client sent.
    pub fn tuple(&self, packet: &(impl Packet + ?Sized)) -> Option<Tuple> {
        let client_port = u16::from_be_bytes(packet.read(self.tcp_at)?).into();
        let (client, server) = match packet.read::<1>(0)?[0] >> 4 {
            4 => (mapped(packet.read(12)?), mapped(packet.read(16)?)),
            _ => (packet.read(8)?, packet.read(24)?),
        };
        Some(Tuple { client, server, client_port })
    }

    pub fn fitness(&self, packet: &(impl Packet + ?Sized)) -> Fitness {
        let plain_ip = match packet.read(0) {
            Some([first]) if first >> 4 == 4 => self.tcp_at == IPV4_HEADER,
            _ => self.tcp_at == IPV6_HEADER,
        };
        let mut at = self.tcp_at + 20;
        let mut plain =
            plain_ip && self.flags & (URG | RST) == 0 && !(self.is_syn() && self.len > 0);
        for _ in 0..12 {
            let step = match if at < self.payload_at { packet.read(at) } else { Some([0]) } {
                Some([0]) => return if plain { Fitness::Replayable } else { Fitness::Refusable },
                Some([1]) => Some([1]),
                // MD5 and AO.
                Some([19 | 29]) => return Fitness::Signed,
                Some([kind]) => {
                    // MSS, window scale, SACK, timestamps, and accurate ECN.
                    plain &= matches!(kind, 2..=5 | 8 | 172 | 174);
                    packet.read(at + 1)
                }
                None => None,
            };
            let Some([step]) = step else { break };
            at = crate::stats::opaque(at + u32::from(step));
        }
        Fitness::Refusable
    }
}

/// What a late copy of a segment is good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fitness {
    /// It means what the original did.
    Replayable,
    /// It may not: it has IP options or extension headers, or is under MPTCP, Fast Open or a TCP
    /// option yet to be invented. A SYN is still good enough to reach the refuser.
    Refusable,
    /// Only the server has the key to answer it.
    Signed,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn packet(flags: u8, options: &[u8], payload: &[u8]) -> Vec<u8> {
        let ip = [0x45, 0, 0, 0, 0, 0, 0, 0, 64, TCP, 0, 0, 10, 0, 0, 2, 10, 0, 0, 1];
        let offset = (5 + options.len() as u8 / 4) << 4;
        let tcp = [
            0x80, 1, 0x15, 0x38, 0xff, 0xff, 0xff, 0xfe, 0, 0, 0, 9, offset, flags, 0, 0, 0, 0, 0,
            0,
        ];
        [&ip, &tcp, options, payload].concat()
    }

    fn replayable(packet: &[u8]) -> bool {
        Segment::parse(packet).unwrap().fitness(packet) == Fitness::Replayable
    }

    #[test]
    fn reads_a_segment_whose_numbers_wrap() {
        let packet = &packet(ACK, &[1; 4], b"hello")[..];
        let segment = Segment::parse(packet).unwrap();
        assert_eq!(
            (segment.len, segment.payload_at, segment.ack, segment.end()),
            (5, 44, Seq(9), Seq(3))
        );
        assert!(segment.covers(Seq(u32::MAX)) && segment.covers(Seq(2)) && !segment.covers(Seq(3)));
        assert!(segment.end().is_after(segment.seq));
        let tuple = Tuple {
            client: mapped([10, 0, 0, 2]),
            server: mapped([10, 0, 0, 1]),
            client_port: 0x8001,
        };
        assert_eq!(segment.tuple(packet), Some(tuple));
    }

    #[test]
    fn only_plain_segments_are_replayable() {
        let linux = [2, 4, 5, 180, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0, 1, 3, 3, 7];
        assert!(replayable(&packet(SYN, &linux, b"")));
        assert!(!replayable(&packet(SYN, &linux, b"fast open")));
        for kind in [19, 29, 30, 34, 254] {
            assert!(!replayable(&packet(SYN, &[&linux[..], &[kind, 4, 0, 0]].concat(), b"")));
        }
        assert!(!replayable(&packet(ACK, &[8, 0, 0, 0], b"an option of no length")));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_payload_lies_within_any_packet(version in 0x40..0x70u8, rest in prop::collection::vec(any::<u8>(), 0..120)) {
            let packet = &[&[version, 0, 0, 0, 0, 0, TCP, 0, 0, TCP], &rest[..]].concat()[..];
            if let Some(segment) = Segment::parse(packet) {
                segment.fitness(packet);
                segment.tuple(packet);
                prop_assert_eq!(segment.payload_at + segment.len, packet.size());
            }
        }
    }
}
