//! Segments of any shape, as the kernel side reads them and as the daemon sends them again.

use etherparse::{
    IpHeaders, Ipv4Options, NetSlice, PacketBuilder, SlicedPacket, TcpOptions, TransportSlice,
};
use gate_common::segment::{Fitness, Segment, Seq, mapped};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;

/// MSS, window scale, the two of SACK, timestamps, and the two of accurate ECN.
const PLAIN_OPTIONS: [u8; 7] = [2, 3, 4, 5, 8, 172, 174];

/// What a client sends.
#[derive(Clone, Debug)]
struct Sent {
    ends: [SocketAddr; 2],
    ip_option_words: usize,
    seq: u32,
    /// Each one's kind and value.
    options: Vec<(u8, Vec<u8>)>,
    payload: Vec<u8>,
}

impl Sent {
    /// As another library writes it.
    fn wire(&self) -> Vec<u8> {
        let [client, server] = self.ends;
        let ip = match (client.ip(), server.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip = Ipv4Header::new(0, 64, 6.into(), from.octets(), to.octets()).unwrap();
                ip.options = Ipv4Options::try_from(&vec![1; 4 * self.ip_option_words][..]).unwrap();
                PacketBuilder::ip(IpHeaders::Ipv4(ip, Default::default()))
            }
            (from, to) => PacketBuilder::ipv6(octets(from), octets(to), 64),
        };
        let option =
            |(kind, value): &(u8, Vec<u8>)| [&[*kind, 2 + value.len() as u8], &value[..]].concat();
        let mut tcp = TcpHeader::new(client.port(), server.port(), self.seq, 502);
        tcp.options =
            TcpOptions::try_from_slice(&Vec::from_iter(self.options.iter().flat_map(option)))
                .unwrap();
        tcp.ack = true;
        let mut bytes = Vec::new();
        ip.tcp_header(tcp).write(&mut bytes, &self.payload).unwrap();
        bytes
    }
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => mapped(ip.octets()),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// Two ends of one family.
fn ends(v6: bool) -> impl Strategy<Value = [SocketAddr; 2]> {
    let end = any::<([u8; 4], [u8; 16], u16)>().prop_map(move |(short, long, port)| {
        SocketAddr::new(if v6 { long.into() } else { short.into() }, port)
    });
    [end.clone(), end]
}

fn sent() -> impl Strategy<Value = Sent> {
    let kind = prop_oneof![4 => prop::sample::select(&PLAIN_OPTIONS[..]), 1 => 2..=u8::MAX];
    let options = vec((kind, vec(any::<u8>(), 0..=8)), 0..=4);
    let ip_option_words = prop_oneof![Just(0), 1..=10usize];
    let seq = prop_oneof![any::<u32>(), u32::MAX - 300..];
    (any::<bool>().prop_flat_map(ends), ip_option_words, seq, options, vec(any::<u8>(), 0..300))
        .prop_map(|(ends, ip_option_words, seq, options, payload)| Sent {
            ends,
            ip_option_words,
            seq,
            options,
            payload,
        })
}

/// Whether the checksum is valid or the offload's seed, by a sum that owes nothing to ours.
fn is_intact(bytes: &[u8]) -> bool {
    let Ok(SlicedPacket { net: Some(net), transport: Some(TransportSlice::Tcp(tcp)), .. }) =
        SlicedPacket::from_ip(bytes)
    else {
        return false;
    };
    let addresses = match net {
        NetSlice::Ipv4(_) => &bytes[12..20],
        _ => &bytes[8..40],
    };
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum = |bytes: &[u8]| bytes.chunks(2).map(word).sum::<u32>();
    let pseudo = sum(addresses) + 6 + tcp.slice().len() as u32;
    (pseudo + sum(tcp.slice())).is_multiple_of(0xffff)
        || pseudo % 0xffff == u32::from(tcp.checksum()) % 0xffff
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_kernel_side_reads_what_was_sent(sent in sent()) {
        let bytes = &sent.wire()[..];
        let segment = Segment::parse(bytes).unwrap();
        prop_assert_eq!(segment.seq, Seq(sent.seq));
        prop_assert_eq!(&bytes[segment.payload_at as usize..][..segment.len as usize], &sent.payload);
        let [client, server] = sent.ends;
        for (tuple, from, to) in [(segment.tuple(bytes), client, server), (segment.reply_tuple(bytes), server, client)] {
            let read = tuple.map(|tuple| (tuple.client, tuple.client_port, tuple.server));
            prop_assert_eq!(read, Some((octets(from.ip()), from.port().into(), octets(to.ip()))));
        }
        let is_plain = sent.options.iter().all(|(kind, _)| PLAIN_OPTIONS.contains(kind))
            && (client.is_ipv6() || sent.ip_option_words == 0);
        prop_assert_eq!(segment.fitness(bytes) == Fitness::Replayable, is_plain);
    }

    #[test]
    fn a_segment_behind_extension_headers_is_read_but_never_parked(
        (ends, sent) in (ends(true), sent()),
        extensions in vec((prop::sample::select(&[0, 43, 60][..]), any::<u8>()), 1..=4),
    ) {
        let mut bytes = Sent { ends, ..sent.clone() }.wire();
        for (kind, length) in extensions {
            let mut extension = vec![0; 8 * (1 + usize::from(length))];
            (extension[0], extension[1], bytes[6]) = (bytes[6], length, kind);
            bytes.splice(40..40, extension);
        }
        let segment = Segment::parse(&bytes[..]).unwrap();
        prop_assert_eq!(&bytes[segment.payload_at as usize..], sent.payload);
        prop_assert_ne!(segment.fitness(&bytes[..]), Fitness::Replayable);
    }

    #[test]
    fn pieces_are_what_the_client_would_have_sent(
        (ends, sent) in sent().prop_flat_map(|sent| (ends(sent.ends[0].is_ipv6()), Just(sent))),
        most in 1..400usize,
    ) {
        let mut packet = Packet::parse(&sent.wire()).unwrap();
        packet.readdress(ends[0], ends[1]);
        let mut payload = Vec::<u8>::new();
        for bytes in packet.pieces(most) {
            let piece = Packet::parse(&bytes).unwrap().payload().to_vec();
            prop_assert!(piece.len() <= most);
            let seq = sent.seq.wrapping_add(payload.len() as u32);
            payload.extend(&piece);
            let expected = Sent { ends, seq, payload: piece, ..sent.clone() }.wire();
            prop_assert_eq!(bytes, expected);
        }
        prop_assert_eq!(payload, sent.payload);
    }

    #[test]
    fn damage_that_tcp_would_notice_never_reaches_the_database(
        sent in sent(),
        flips in vec((any::<Index>(), 1..=u8::MAX), 0..4),
        lost in prop_oneof![Just(0), 1..400usize],
    ) {
        let mut bytes = sent.wire();
        // IP has checked its own header before ingress runs.
        let ip_len = if sent.ends[0].is_ipv4() { 20 + 4 * sent.ip_option_words } else { 40 };
        for (at, bits) in flips {
            *at.get_mut(&mut bytes[ip_len..]) ^= bits;
        }
        bytes.truncate(bytes.len().saturating_sub(lost));
        if let Some(packet) = Packet::parse(&bytes) {
            prop_assert!(packet.payload() == sent.payload || is_intact(&bytes));
        }
    }

    #[test]
    fn both_sides_find_the_same_payload_behind_any_header(
        sent in sent(),
        changes in vec((0..80usize, any::<u8>()), 0..4),
    ) {
        let mut bytes = sent.wire();
        for (at, value) in changes {
            let at = at % bytes.len();
            bytes[at] = value;
        }
        if let (Some(segment), Some(packet)) = (Segment::parse(&bytes[..]), Packet::parse(&bytes)) {
            prop_assert_eq!(packet.payload(), &bytes[segment.payload_at as usize..]);
            prop_assert!(packet.pieces(100).all(|piece| Packet::parse(&piece).is_some()));
        }
    }
}
