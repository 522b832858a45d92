//! The client/server protocol of MySQL and MariaDB.
//!
//! A reply ends with an OK, EOF or ERR packet. Walking all its packets to get there would cost as
//! much as the rows do, so only the places where that packet can begin are looked at.

use super::{Facts, Intent, Payload, Reader, Refusal, Status, Wire};
use crate::segment::Packet;

const OK: u8 = 0x00;
const EOF: u8 = 0xfe;
const ERR: u8 = 0xff;

const COM_QUIT: u8 = 0x01;
const COM_QUERY: u8 = 0x03;
const COM_STMT_CLOSE: u8 = 0x19;

/// The lengths of a request for `KILL QUERY 1`, and for one with ten digits, a semicolon and the
/// two bytes that say that it has no attributes.
const KILL_LEN: core::ops::RangeInclusive<u32> = 17..=29;

const IN_TRANSACTION: u8 = 0x01;
const MORE_RESULTS: u8 = 0x08;

/// The length of the answer to a prepare, which begins as an OK packet does and has no status.
const PREPARED: u32 = 12;

/// Error 1040 in place of the greeting, where it has no SQLSTATE.
const REFUSAL: &[u8] = b"\x4b\0\0\0\xff\x10\x04Too many connections (dbweir: the server is overloaded, try again later)";

pub struct Mysql;

impl Wire for Mysql {
    const FACTS: Facts =
        Facts { name: "mysql", parks_requests: true, refusal: Refusal::AtOnce(REFUSAL) };

    fn read(_: &mut Reader, reply: &Payload<impl Packet + ?Sized>) -> Status {
        let Some([low, middle, high, _, kind]) = reply.head() else { return Status::Other };
        let len = u32::from_le_bytes([low, middle, high, 0]);
        let alone = len + 4 == reply.len;
        if kind == OK && is_binlog_event(reply, len) {
            return Status::Replicating;
        }
        let flags = match kind {
            // It has no status, and a failed procedure can leave a transaction open.
            ERR if alone => return Status::Failed,
            OK if alone && len == PREPARED => return Status::InTransaction,
            OK if alone => flags_of_ok(reply),
            _ => flags_at_end(reply),
        };
        match flags {
            Some(flags) if flags & MORE_RESULTS != 0 => Status::Other,
            Some(flags) if flags & IN_TRANSACTION != 0 => Status::InTransaction,
            Some(_) => Status::Idle,
            // Under CLIENT_DEPRECATE_EOF, the last column's definition ends the reply.
            None if kind == OK && len == PREPARED && defines_columns(reply) => Status::Unchanged,
            None => Status::Other,
        }
    }

    fn intent(len: u32, request: Option<&Payload<impl Packet + ?Sized>>) -> Intent {
        let Some(request) = request else {
            // A ping is as long as a goodbye, and a reset as a close. Neither does any work.
            return match len {
                5 => Intent::Goodbye,
                9 => Intent::Silent,
                _ if KILL_LEN.contains(&len) => Intent::MayCancel,
                _ => Intent::Work,
            };
        };
        match (len, request.byte(4)) {
            (5, Some(COM_QUIT)) => Intent::Goodbye,
            (9, Some(COM_STMT_CLOSE)) => Intent::Silent,
            (_, Some(COM_QUERY)) if is_kill(request) => Intent::MayCancel,
            _ => Intent::Work,
        }
    }
}

/// The word may come after a space or two, or after the count of attributes.
fn is_kill(query: &Payload<impl Packet + ?Sized>) -> bool {
    query.head().is_some_and(|[_, _, _, _, _, text @ ..]: [u8; 13]| {
        let lower_case = u64::from_le_bytes(text) | 0x2020_2020_2020_2020;
        (0..=4).any(|skipped| (lower_case >> (8 * skipped)) as u32 == u32::from_le_bytes(*b"kill"))
    })
}

/// Whether the packet behind a prepare's OK is a definition, which begins with the catalog's name.
fn defines_columns(reply: &Payload<impl Packet + ?Sized>) -> bool {
    reply.head::<24>().is_some_and(|[.., a, b, c, d]| [a, b, c, d] == *b"\x03def")
}

/// The status follows the affected rows and the last id, both of variable length.
fn flags_of_ok(reply: &Payload<impl Packet + ?Sized>) -> Option<u8> {
    let skip = |at: u32| {
        reply.byte(at).map(|first| match first {
            0xfc => at + 3,
            0xfd => at + 4,
            0xfe => at + 9,
            _ => at + 1,
        })
    };
    reply.byte(skip(skip(5)?)?)
}

/// A result ends with an EOF packet, or with an OK packet in its shortest form.
fn flags_at_end(reply: &Payload<impl Packet + ?Sized>) -> Option<u8> {
    match reply.tail::<11>()? {
        [_, _, 5, 0, 0, _, EOF, _, _, flags, _] if reply.len >= 9 => Some(flags),
        [7, 0, 0, _, EOF | OK, ..0xfb, 0, flags, _, _, _] if reply.len >= 11 => Some(flags),
        _ => None,
    }
}

/// An event is sent as an OK packet, and repeats its size. Semi-synchronous replication puts two
/// more bytes in front.
fn is_binlog_event(reply: &Payload<impl Packet + ?Sized>, len: u32) -> bool {
    reply.head::<20>().is_some_and(|head| {
        let size =
            |at: usize| u32::from_le_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]);
        len >= 20 && (size(14) == len - 1 || (head[5] == 0xef && size(16) == len - 3))
    })
}

#[cfg(test)]
mod tests {
    use super::{Status::*, *};

    const AUTOCOMMIT: u8 = 0x02;

    fn packet(body: &[u8]) -> Vec<u8> {
        [&[body.len() as u8, 0, 0, 1], body].concat()
    }

    fn ok(flags: u8) -> Vec<u8> {
        packet(&[OK, 1, 0, flags, 0, 0, 0])
    }

    fn result(end: &[u8]) -> Vec<u8> {
        [packet(&[1]), packet(b"\x03def"), packet(b"\x011"), packet(end)].concat()
    }

    fn statuses<const N: usize>(replies: [Vec<u8>; N]) -> [Status; N] {
        let mut reader = Reader::default();
        replies.map(|reply| {
            Mysql::read(&mut reader, &Payload::after_margin(&[vec![0; 16], reply].concat()))
        })
    }

    #[test]
    fn the_status_is_found_at_the_end_of_every_kind_of_reply() {
        for (flags, expected) in [
            (AUTOCOMMIT, Idle),
            (0, Idle),
            (AUTOCOMMIT | IN_TRANSACTION, InTransaction),
            (MORE_RESULTS, Other),
        ] {
            let replies = [
                ok(flags),
                packet(
                    &[&[OK, 0xfc, 3, 3, 0xfd, 3, 3, 3, flags, 0, 0, 0][..], b"Rows matched: 771"]
                        .concat(),
                ),
                result(&[EOF, 0, 0, flags, 0]),
                result(&[EOF, 0, 0, flags, 0, 0, 0]),
                [result(&[EOF, 0, 0, MORE_RESULTS, 0]), ok(flags)].concat(),
            ];
            assert_eq!(statuses(replies), [expected; 5]);
        }
    }

    #[test]
    fn an_error_is_never_idle() {
        assert_eq!(statuses([ok(AUTOCOMMIT), packet(b"\xff\x28\x04#42000syntax")]), [Idle, Failed]);
    }

    #[test]
    fn what_only_looks_like_an_ok_packet_is_not_idle() {
        let prepared = packet(&[OK, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        let event = |prefix: &[u8]| {
            packet(&[&[OK], prefix, &[1, 1, 2, 0, 27, 1, 0, 0, 0, 23, 0, 0, 0], &[0; 10]].concat())
        };
        let replies = [
            prepared,
            packet(b"\xfb/data.csv"),
            packet(b"\x0a11.4\0"),
            event(&[]),
            event(&[0xef, 1]),
        ];
        assert_eq!(statuses(replies), [InTransaction, Other, Other, Replicating, Replicating]);
    }

    #[test]
    fn a_prepare_is_answered_with_or_without_a_closing_eof() {
        let prepared = packet(&[OK, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
        let column = packet(b"\x03def\0\0\0\x011\0\x0c\x3f\0\x01\0\0\0\x03\x81\0\0\0\0");
        let bare = [prepared, column].concat();
        let closed = [bare.clone(), packet(&[EOF, 0, 0, AUTOCOMMIT, 0])].concat();
        assert_eq!(statuses([bare, closed]), [Unchanged, Idle]);
    }

    #[test]
    fn a_close_is_silent_and_a_kill_is_suspected_in_plaintext_and_under_tls() {
        let long = b"\x03SELECT name FROM people WHERE id = 12345 LIMIT 1";
        for (body, expected) in [
            (&[COM_STMT_CLOSE, 1, 0, 0, 0][..], Intent::Silent),
            (&[COM_QUIT], Intent::Goodbye),
            (b"\x03kill query 7", Intent::MayCancel),
            (b"\x03\0\x01 KILL QUERY 4294967295", Intent::MayCancel),
            (long, Intent::Work),
        ] {
            let bytes = [vec![0; 16], packet(body)].concat();
            let request = Payload::after_margin(&bytes);
            assert_eq!(Mysql::intent(request.len, Some(&request)), expected);
            assert_eq!(Mysql::intent(request.len, None::<&Payload<[u8]>>), expected);
        }
    }

    #[test]
    fn the_refusal_states_its_length() {
        assert_eq!(usize::from(REFUSAL[0]), REFUSAL.len() - 4);
    }
}
