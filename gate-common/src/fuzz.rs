//! Replies of any content, cut anywhere. `PROPTEST_CASES` sets how many are tried.

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use crate::wire::{MARGIN, Payload, Protocol, Reader, Status, tls};

const READY: &[u8] = b"Z\0\0\0\x05I";

/// Rich in the bytes that the protocols give a meaning to.
fn data() -> impl Strategy<Value = Vec<u8>> {
    let marks: &[&[u8]] =
        &[READY, b"Z\0\0\0", b"\0", b"\0\0\0", b"\x05\0\0\x01\xfe", b"\x17\x03\x03"];
    let piece = prop_oneof![
        prop::sample::select(marks).prop_map(<[u8]>::to_vec),
        vec(0..16u8, 1..4),
        vec(any::<u8>(), 1..4),
    ];
    vec(piece, 0..8).prop_map(|pieces| pieces.concat())
}

/// Calls `read` on `bytes`, with `around` before and after them.
fn within<T>(around: &[u8], bytes: &[u8], read: impl FnOnce(&Payload<[u8]>) -> T) -> T {
    let packet = [&[0; MARGIN as usize], around, bytes, around].concat();
    read(&Payload {
        packet: &packet[..],
        at: MARGIN + around.len() as u32,
        len: bytes.len() as u32,
    })
}

/// Where each piece of `stream` ends, and the status there.
fn statuses(protocol: Protocol, stream: &[u8], cuts: &[Index]) -> Vec<(usize, Status)> {
    let mut ends = Vec::from_iter(cuts.iter().map(|cut| 1 + cut.index(stream.len())));
    ends.push(stream.len());
    ends.sort_unstable();
    ends.dedup();
    let (mut reader, mut start) = (Reader::default(), 0);
    let read = |end| {
        let piece = &stream[std::mem::replace(&mut start, end)..end];
        (end, within(&[], piece, |reply| protocol.read(&mut reader, reply)))
    };
    ends.into_iter().map(read).collect()
}

fn postgres_message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(4 + body.len() as u32).to_be_bytes(), body].concat()
}

fn mysql_number(number: u64) -> Vec<u8> {
    let bytes = number.to_le_bytes();
    match number {
        ..0xfb => vec![bytes[0]],
        0xfb..0x1_0000 => [&[0xfc], &bytes[..2]].concat(),
        0x1_0000..0x100_0000 => [&[0xfd], &bytes[..3]].concat(),
        _ => [&[0xfe], &bytes[..]].concat(),
    }
}

/// An OK packet, or a result with either kind of ending, that gives these status flags. Its count of
/// rows and its last id have at most so many `bits`.
fn mysql_reply(flags: u8, bits: u32) -> impl Strategy<Value = Vec<u8>> {
    let number = || (any::<u64>(), 64 - bits..64).prop_map(|(all, cut)| mysql_number(all >> cut));
    let ok = (number(), number(), any::<u8>(), "[ -~]{0,20}").prop_map(
        move |(rows, id, warnings, info)| {
            vec![[&[0][..], &rows, &id, &[flags, 0, warnings, 0], info.as_bytes()].concat()]
        },
    );
    let endings = vec![vec![0xfe, 0, 0, flags, 0], vec![0xfe, 0, 0, flags, 0, 0, 0]];
    let row = data().prop_map(|value| [mysql_number(value.len() as u64), value].concat());
    let result = (vec(row, 0..4), prop::sample::select(endings))
        .prop_map(|(rows, end)| [vec![vec![1], b"\x03def".to_vec()], rows, vec![end]].concat());
    prop_oneof![ok, result].prop_map(|bodies| {
        let packet = |(body, number): (Vec<u8>, u8)| [vec![body.len() as u8, 0, 0, number], body];
        bodies.into_iter().zip(1..).flat_map(packet).flatten().collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_protocol_is_swayed_by_bytes_outside_the_payload(
        protocol in prop::sample::select(Protocol::ALL),
        dialogue in vec(data(), 1..4),
        around in data(),
        overhead in 0..100u32,
    ) {
        let verdicts = |around: &[u8]| {
            let mut reader = Reader::default();
            let mut judge = |payload: &Payload<[u8]>| (
                protocol.read_login(&mut reader, payload),
                protocol.read(&mut reader, payload),
                protocol.intent(payload, tls::Overhead::of(overhead, 0)),
                tls::is_record(payload),
            );
            Vec::from_iter(dialogue.iter().map(|bytes| within(around, bytes, &mut judge)))
        };
        prop_assert_eq!(verdicts(&around), verdicts(&[]));
    }

    /// A cut right behind data that spells ReadyForQuery misleads the reader until the next piece.
    #[test]
    fn a_postgres_reply_ends_idle_only_outside_a_transaction(
        rows in vec(data(), 0..4),
        state in prop::sample::select(&b"ITE"[..]),
        cuts in vec(any::<Index>(), 0..12),
    ) {
        let mut reply = Vec::from_iter(rows.iter().flat_map(|row| postgres_message(b'D', row)));
        reply.extend(postgres_message(b'Z', &[state]));
        let statuses = statuses(Protocol::Postgres, &reply, &cuts);
        prop_assert_eq!(statuses.last() == Some(&(reply.len(), Status::Idle)), state == b'I');
        for (end, status) in statuses {
            prop_assert_eq!(status == Status::Idle, reply[..end].ends_with(READY));
        }
    }

    #[test]
    fn a_mysql_reply_never_ends_idle_inside_a_transaction(
        reply in any::<u8>().prop_flat_map(|flags| mysql_reply(flags | 1, 64)),
        cuts in vec(any::<Index>(), 0..4),
    ) {
        let last = statuses(Protocol::Mysql, &reply, &cuts).pop();
        prop_assert_ne!(last, Some((reply.len(), Status::Idle)));
    }

    /// The answer to a prepare is as long as some OK packets, so those are not trusted. A wider
    /// id could spell the size of a binlog event.
    #[test]
    fn a_whole_mysql_reply_outside_a_transaction_is_idle(reply in mysql_reply(2, 32)) {
        let status = if reply.len() == 16 { Status::InTransaction } else { Status::Idle };
        prop_assert_eq!(statuses(Protocol::Mysql, &reply, &[]), [(reply.len(), status)]);
    }
}
