//! PostgreSQL's frontend/backend protocol, version 3.

use super::{Facts, Intent, Payload, Reader, Refusal, Status, Wire};
use crate::segment::Packet;

/// ReadyForQuery, up to its last byte, which tells of the transaction.
const READY: [u8; 5] = *b"Z\0\0\0\x05";
/// The end of the answer to a BEGIN. Before the tag stands the last byte of its message's length.
const BEGUN: [u8; 13] = *b"\x0aBEGIN\0Z\0\0\0\x05T";
/// That answer with ParseComplete, BindComplete and NoData before it. Any longer one also answers
/// another statement, which may have taken a lock.
const MAX_BEGUN_LEN: u32 = 32;
const TERMINATE: [u8; 5] = *b"X\0\0\0\x04";
/// A reader's state between an SSLRequest and its answer.
const ASKED_FOR_TLS: u8 = u8::MAX;

/// An ErrorResponse with the code that the server itself gives for too many connections.
pub const REFUSAL: &[u8] =
    b"E\0\0\0\x4dSFATAL\0VFATAL\0C53300\0Mdbweir: the server is overloaded, try again later\0\0";
/// The same with "cannot connect now", the one code after which libpq tries its next host.
pub const STANDBY_REFUSAL: &[u8] =
    b"E\0\0\0\x4dSFATAL\0VFATAL\0C57P03\0Mdbweir: the server is overloaded, try again later\0\0";

pub struct Postgres;

impl Wire for Postgres {
    const FACTS: Facts =
        Facts { name: "postgres", parks_requests: true, refusal: Refusal::Negotiated };

    /// The server flushes after ReadyForQuery, so it is the end of a segment, or of two if a buffer
    /// filled up within it. The reader counts how many of its bytes the stream now ends with.
    fn read(reader: &mut Reader, reply: &Payload<impl Packet + ?Sized>) -> Status {
        if reader.0 == ASKED_FOR_TLS {
            reader.0 = 0;
            return if reply.head() == Some(*b"N") {
                Status::DeclinesTls
            } else {
                Status::AcceptsTls
            };
        }
        let len = reply.len.min(6);
        let Some(tail) = reply.tail::<6>() else { return Status::Other };
        let number = |[a, b, c, d, e, f]: [u8; 6]| u64::from_be_bytes([0, 0, a, b, c, d, e, f]);
        let [a, b, c, d, e] = READY;
        let prefix = |bytes: u32| number([0, a, b, c, d, e]) >> (40 - 8 * bytes);
        let last = |value: u64, bytes: u32| value & ((1 << (8 * bytes)) - 1);
        let stream = prefix(u32::from(reader.0).min(5)) << (8 * len) | last(number(tail), len);
        reader.0 =
            (1..=5).rev().find(|&bytes| last(stream, bytes) == prefix(bytes)).unwrap_or(0) as u8;
        match (last(stream >> 8, 5) == prefix(5), stream as u8) {
            (true, b'I') => Status::Idle,
            (true, b'T') if is_bare_begin(reply) => Status::Begun,
            (true, b'T' | b'E') => Status::InTransaction,
            _ if is_replication(reply) => Status::Replicating,
            _ => Status::Other,
        }
    }

    fn read_login(reader: &mut Reader, request: &Payload<impl Packet + ?Sized>) -> bool {
        let head = request.head();
        if head.map(Opening::parse) == Some(Opening::SslRequest) {
            reader.0 = ASKED_FOR_TLS;
        }
        // A StartupMessage: its length, and the protocol's major version.
        matches!(head, Some([0, 0, _, _, 0, 3, _, _]))
    }

    /// A cancel needs no reading: the daemon sees the signal that it ends in.
    fn intent(len: u32, request: Option<&Payload<impl Packet + ?Sized>>) -> Intent {
        let is_terminate = len == 5 && request.is_none_or(|it| it.head() == Some(TERMINATE));
        if is_terminate { Intent::Goodbye } else { Intent::Work }
    }
}

fn is_bare_begin(reply: &Payload<impl Packet + ?Sized>) -> bool {
    let is_first = reply.len == 17 || matches!(reply.head(), Some([b'1' | b'2']));
    (17..=MAX_BEGUN_LEN).contains(&reply.len) && is_first && reply.tail() == Some(BEGUN)
}

/// CopyBothResponse, or CopyData with WAL or a keepalive. Those go on with a WAL position, whose
/// first byte is zero, and no row of a COPY begins like that.
fn is_replication(reply: &Payload<impl Packet + ?Sized>) -> bool {
    matches!(reply.head(), Some([b'W', 0, 0, 0, 7, 0, 0] | [b'd', 0, _, _, _, b'w' | b'k', 0]))
}

/// The first message of a connection, or the first after encryption is settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    SslRequest,
    GssRequest,
    /// With the length of the rest: the backend's PID and its secret.
    CancelRequest(usize),
    /// A StartupMessage, or anything else.
    Startup,
}

impl Opening {
    pub fn parse(head: [u8; 8]) -> Self {
        let head = u64::from_be_bytes(head);
        match ((head >> 32) as usize, head as u32) {
            (8, 80_877_103) => Self::SslRequest,
            (8, 80_877_104) => Self::GssRequest,
            // The secret is 4 bytes long, or up to 256 from protocol 3.2 on.
            (len @ 16..=268, 80_877_102) => Self::CancelRequest(len - 8),
            _ => Self::Startup,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statuses(pieces: &[&[u8]]) -> Vec<Status> {
        let mut reader = Reader::default();
        let read = |piece: &&[u8]| {
            // What stands before a payload must not be taken for a part of it.
            let packet = [b"...........Z\0\0\0\x05", *piece].concat();
            Postgres::read(&mut reader, &Payload::after_margin(&packet))
        };
        pieces.iter().map(read).collect()
    }

    #[test]
    fn idle_is_found_however_the_reply_is_split() {
        let reply = b"C\0\0\0\x0dSELECT Z\0Z\0\0\0\x05I";
        for first in 1..reply.len() - 1 {
            for second in first + 1..reply.len() {
                let pieces = [&reply[..first], &reply[first..second], &reply[second..]];
                assert_eq!(statuses(&pieces), [Status::Other, Status::Other, Status::Idle]);
            }
        }
    }

    #[test]
    fn nothing_else_is_idle() {
        for reply in [&b"I"[..], b"Z\0\0\0\x05IA\0\0\0\x04"] {
            assert_eq!(statuses(&[reply]), [Status::Other]);
        }
        assert_eq!(statuses(&[b"Z\0\0\0\x05I", b"I"]), [Status::Idle, Status::Other]);
    }

    #[test]
    fn only_a_begin_that_stands_alone_has_begun() {
        let (begin, ready) = (&b"C\0\0\0\x0aBEGIN\0"[..], &b"Z\0\0\0\x05T"[..]);
        let (extended, lock) =
            (&b"1\0\0\0\x042\0\0\0\x04n\0\0\0\x04"[..], b"C\0\0\0\x0dUPDATE 1\0");
        for (reply, expected) in [
            (vec![begin, ready], Status::Begun),
            (vec![extended, begin, ready], Status::Begun),
            (vec![begin, lock, ready], Status::InTransaction),
            (vec![lock, begin, ready], Status::InTransaction),
            (vec![b"Z\0\0\0\x05E"], Status::InTransaction),
        ] {
            assert_eq!(statuses(&[&reply.concat()]), [expected]);
        }
    }

    #[test]
    fn only_the_answer_to_an_ssl_request_tells_of_tls() {
        let exchange = |request: &[u8], reply: &[u8]| {
            let mut reader = Reader::default();
            Postgres::read_login(
                &mut reader,
                &Payload::after_margin(&[&[0; 16], request].concat()),
            );
            Postgres::read(&mut reader, &Payload::after_margin(&[&[0; 16], reply].concat()))
        };
        assert_eq!(exchange(b"\0\0\0\x08\x04\xd2\x16\x2f", b"S"), Status::AcceptsTls);
        assert_eq!(exchange(b"\0\0\0\x08\x04\xd2\x16\x2f", b"N"), Status::DeclinesTls);
        assert_eq!(exchange(b"\0\0\0\x08\x04\xd2\x16\x30", b"N"), Status::Other);
    }

    #[test]
    fn a_replication_stream_is_told_from_a_copy() {
        let replies: [&[u8]; 3] =
            [b"W\0\0\0\x07\0\0\0", b"d\0\0\x20\x1dw\0\0\0\0", b"d\0\0\0\x09word\n"];
        assert_eq!(statuses(&replies), [Status::Replicating, Status::Replicating, Status::Other]);
    }

    #[test]
    fn the_refusal_states_its_length() {
        assert_eq!(REFUSAL[1..5], (REFUSAL.len() as u32 - 1).to_be_bytes());
    }

    #[test]
    fn a_cancel_request_of_absurd_length_is_not_one() {
        assert_eq!(Opening::parse(*b"\0\0\0\x10\x04\xd2\x16\x2e"), Opening::CancelRequest(8));
        assert_eq!(Opening::parse(*b"\x7f\0\0\x10\x04\xd2\x16\x2e"), Opening::Startup);
    }
}
