//! Redis and Valkey. Their clients pipeline and block, so a reply does not show a session to be idle.

use super::{Facts, Payload, Refusal, Wire};
use crate::{segment::Packet, stats::opaque};

/// A command with more words than this is not followed to its end.
const MAX_WORDS: u32 = 12;
/// Of a number. A longer word would not fit in a packet.
const MAX_DIGITS: u32 = 5;

pub struct Redis;

impl Wire for Redis {
    const FACTS: Facts = Facts {
        name: "redis",
        parks_requests: false,
        // Clients match this text, so it cannot name the gate. Sent any sooner, it makes redis-py
        // take the connection for a dirty one, and report that instead.
        refusal: Refusal::InReply(b"-ERR max number of clients reached\r\n"),
    };
}

/// The first 16 bytes of a command's name, whatever their case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(pub [u64; 2]);

impl Name {
    /// The bytes do not begin with a command: they are encrypted, typed by hand, or in a value.
    pub const UNKNOWN: Self = Self([1, 0]);
    pub const PIPELINE: Self = Self([2, 0]);

    pub const fn of(name: &[u8]) -> Self {
        let (mut words, mut at) = ([0; 2], 0);
        while at < name.len() && at < 16 {
            words[at / 8] |= ((name[at] | 0x20) as u64) << (8 * (at % 8));
            at += 1;
        }
        Self(words)
    }

    fn read(request: &Payload<impl Packet + ?Sized>, at: u32, len: u32) -> Option<Self> {
        let word = |skipped| {
            let mask = match len.saturating_sub(skipped) {
                0 => return Some(0),
                len @ 1..8 => (1 << (8 * len)) - 1,
                _ => u64::MAX,
            };
            Some((eight_bytes(request, at + skipped)? | 0x2020_2020_2020_2020) & mask)
        };
        Some(Self([word(0)?, word(8)?])).filter(|_| len > 0)
    }
}

/// What a client's segment holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command {
    pub name: Name,
    /// It is all of one command, and no more.
    pub is_whole: bool,
}

impl Command {
    pub fn of(request: &Payload<impl Packet + ?Sized>) -> Self {
        Self::read(request).unwrap_or(Self { name: Name::UNKNOWN, is_whole: false })
    }

    fn read(request: &Payload<impl Packet + ?Sized>) -> Option<Self> {
        let (words, at) = number(request, 0, b'*')?;
        let (len, start) = number(request, at, b'$')?;
        let name = Name::read(request, start, len)?;
        let (mut at, mut left) = (start + len + 2, words.checked_sub(1)?);
        for _ in 1..MAX_WORDS {
            let Some((len, start)) = number(request, at, b'$').filter(|_| opaque(left) > 0) else {
                break;
            };
            (at, left) = (start + len + 2, left - 1);
        }
        let name = if left == 0 && at < request.len { Name::PIPELINE } else { name };
        Some(Self { name, is_whole: left == 0 && at == request.len })
    }

    /// Whether what follows on its connection must not be made to wait.
    pub fn is_spared(self) -> bool {
        macro_rules! begins {
            ($($name:literal),+) => { $(self.name.0[0] == const { Name::of($name).0[0] })||+ };
        }
        self.name == Name::PIPELINE
            || begins!(b"multi", b"watch", b"monitor", b"replconf")
            || begins!(b"subscribe", b"psubscribe", b"ssubscribe")
    }
}

/// Whether a reply may come from a transaction (`+QUEUED`, or an error) or a subscription.
pub fn shows_a_mode(reply: &Payload<impl Packet + ?Sized>) -> bool {
    matches!(reply.head(), None | Some([b'+', b'Q'] | [b'-' | b'>', _]))
}

/// From `at` on, the first in the lowest byte, and zeroes for those beyond the end.
fn eight_bytes(payload: &Payload<impl Packet + ?Sized>, at: u32) -> Option<u64> {
    let left = payload.len.checked_sub(at).filter(|&left| left > 0)?;
    let beyond = 8 - left.min(8);
    let bytes = payload.packet.read(payload.at + at - beyond)?;
    Some(u64::from_le_bytes(bytes) >> (8 * (beyond & 7)))
}

/// The number in a line such as `$12`, and where the next line begins.
fn number(payload: &Payload<impl Packet + ?Sized>, at: u32, sign: u8) -> Option<(u32, u32)> {
    let line = eight_bytes(payload, at).filter(|&line| line as u8 == sign)?;
    // The verifier must forget their bounds, or it follows each length of each word on its own.
    let noise = (line >> 32) as u32;
    let blur = |value: u32| opaque(value ^ noise) ^ noise;
    let mut number = 0;
    for digits in 0..=MAX_DIGITS {
        match (line >> (8 * (digits + 1))) as u8 {
            digit @ b'0'..=b'9' => number = 10 * number + u32::from(digit - b'0'),
            b'\r' if digits > 0 => return Some((blur(number), blur(at + digits + 3))),
            _ => break,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(words: &[&str]) -> String {
        let each = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len()));
        format!("*{}\r\n{}", words.len(), String::from_iter(each))
    }

    fn command(bytes: &str) -> (Name, bool) {
        let it = Command::of(&Payload::after_margin(&[&[0; 16], bytes.as_bytes()].concat()));
        (it.name, it.is_whole)
    }

    #[test]
    fn a_command_is_whole_only_if_it_fills_its_segment() {
        let script = "*1\r\n$4\r\n".repeat(200);
        for words in
            [&["PING"][..], &["keys", ""], &["GeoRadiusByMember", "k"], &["EVAL", &script, "0"]]
        {
            let (bytes, name) = (encode(words), Name::of(words[0].to_uppercase().as_bytes()));
            assert_eq!(command(&bytes), (name, true));
            assert_eq!(command(&bytes.repeat(2)), (Name::PIPELINE, false));
            assert!((0..bytes.len()).all(|length| !command(&bytes[..length]).1));
        }
        assert_eq!(command(&encode(&["MGET"; 13])), (Name::of(b"mget"), false));
        for other in ["PING\r\n", "\x17\x03\x03", "*0\r\n$1\r\na\r\n", "*1\r\n$9999999\r\n"] {
            assert_eq!(command(other), (Name::UNKNOWN, false));
        }
    }
}
