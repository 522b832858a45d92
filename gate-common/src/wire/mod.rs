//! What the gate knows of each protocol: is this reply idle, and how is a client refused?

pub mod postgres;

use crate::segment::{Packet, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Protocol {
    Postgres,
}

/// Where the server stands at the end of some reply bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It has answered, and the session is outside a transaction.
    Idle,
    /// Anything else: in a transaction, in the middle of a reply, or not understood.
    Other,
}

/// Bytes in a packet or in a server's buffer.
pub struct Payload<'p, P: ?Sized> {
    pub packet: &'p P,
    pub at: u32,
    pub len: u32,
}

impl<'p, P: Packet + ?Sized> Payload<'p, P> {
    pub fn of(packet: &'p P, segment: &Segment) -> Self {
        Self { packet, at: segment.payload_at, len: segment.len }
    }

    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        self.packet.read(self.at + offset)
    }
}

/// What a protocol remembers between the pieces of a reply. It holds none of the reply's data.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Reader(u8);

impl Reader {
    /// Takes the next bytes that the server sent.
    pub fn read(&mut self, reply: &Payload<impl Packet + ?Sized>) -> Status {
        postgres::read(self, reply)
    }
}

/// Whether a request only ends the session. That frees a backend, so it never waits.
pub fn is_goodbye(request: &Payload<impl Packet + ?Sized>) -> bool {
    postgres::is_goodbye(request)
}
