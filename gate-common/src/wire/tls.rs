//! The little that can be told from TLS records without their keys.

use core::num::NonZeroU8;

use super::Payload;
use crate::segment::Packet;

pub const HANDSHAKE: u8 = 0x16;
const ALERT: u8 = 0x15;
const APPLICATION_DATA: u8 = 0x17;

/// Whether these bytes begin with a record of application data.
pub fn is_record(payload: &Payload<impl Packet + ?Sized>) -> bool {
    payload.head() == Some([APPLICATION_DATA, 3, 3])
}

pub(super) fn is_alert(payload: &Payload<impl Packet + ?Sized>) -> bool {
    payload.head() == Some([ALERT])
}

/// How many bytes a connection's cipher adds to each record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Overhead(NonZeroU8);

impl Overhead {
    /// From a segment that carries the whole of one write.
    pub fn of(segment_len: u32, plaintext_len: u32) -> Option<Self> {
        let added = segment_len.wrapping_sub(plaintext_len);
        // A header and a tag at the least, and a block cipher's IV and padding at the most.
        NonZeroU8::new(added as u8).filter(|_| (21..=85).contains(&added)).map(Self)
    }

    /// The plaintext in the record that these bytes begin with. Zero if they begin with none.
    pub(super) fn plaintext_len(self, payload: &Payload<impl Packet + ?Sized>) -> u32 {
        let Some([APPLICATION_DATA, 3, 3, high, low]) = payload.head() else { return 0 };
        (5 + u32::from(u16::from_be_bytes([high, low]))).saturating_sub(self.0.get().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Intent, Protocol};

    /// `BEGIN;` under TLS 1.3 is as long as a goodbye under TLS 1.2.
    #[test]
    fn a_goodbye_is_told_by_its_length_under_the_connections_cipher() {
        let packet = [&[0; 16][..], &[APPLICATION_DATA, 3, 3, 0, 29], &[0; 29]].concat();
        let (tls12, tls13) = (Overhead::of(129, 100), Overhead::of(122, 100));
        let intent = |tls| Protocol::Postgres.intent(&Payload::after_margin(&packet), tls);
        assert_eq!([tls12, tls13].map(intent), [Intent::Goodbye, Intent::Work]);
        assert_eq!(Overhead::of(1448, 8192), None);
    }
}
