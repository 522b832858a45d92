//! What the gate knows of each protocol: is this reply idle, and how is a client refused?

pub mod postgres;
pub mod tls;

use crate::segment::{Packet, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Protocol {
    Postgres,
}

/// Where the server stands at the end of some reply bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    /// In a transaction, in the middle of a reply, or not understood.
    Other,
    /// It has answered, and the session is outside a transaction.
    Idle,
    /// It is streaming changes to a replica.
    Replicating,
    /// It has answered a client that asked for TLS.
    AcceptsTls,
    DeclinesTls,
}

/// Bytes in a packet or in a server's buffer. At least [`MARGIN`] readable bytes precede
/// them, so that a fixed-size read of their end is in bounds however short they are.
pub struct Payload<'p, P: ?Sized> {
    pub packet: &'p P,
    pub at: u32,
    pub len: u32,
}

pub const MARGIN: u32 = 16;

impl<'p, P: Packet + ?Sized> Payload<'p, P> {
    pub fn of(packet: &'p P, segment: &Segment) -> Self {
        Self { packet, at: segment.payload_at, len: segment.len }
    }

    fn head<const N: usize>(&self) -> Option<[u8; N]> {
        if self.len < N as u32 { None } else { self.packet.read(self.at) }
    }

    fn tail<const N: usize>(&self) -> Option<[u8; N]> {
        const { assert!(N as u32 <= MARGIN) };
        self.packet.read(self.at + self.len - N as u32)
    }
}

/// What a protocol remembers between the pieces of a dialogue. It holds none of their data.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Reader(u8);

impl Reader {
    /// Takes the next bytes that the server sent.
    pub fn read(&mut self, reply: &Payload<impl Packet + ?Sized>) -> Status {
        postgres::read(self, reply)
    }

    /// Takes bytes that the client sent before it had logged in. True if they cancel a request.
    pub fn hear(&mut self, request: &Payload<impl Packet + ?Sized>) -> bool {
        postgres::hear(self, request)
    }
}

/// Whether a request only ends the session. That frees a backend, so it never waits.
pub fn is_goodbye(request: &Payload<impl Packet + ?Sized>, tls: Option<tls::Overhead>) -> bool {
    match tls {
        Some(overhead) => overhead.is_record_of(postgres::GOODBYE.len() as u32, request),
        None => request.len == 5 && request.head() == Some(postgres::GOODBYE),
    }
}

#[cfg(test)]
impl Payload<'_, [u8]> {
    /// `packet` is the margin and the payload.
    fn after_margin(packet: &[u8]) -> Payload<'_, [u8]> {
        Payload { packet, at: MARGIN, len: packet.len() as u32 - MARGIN }
    }
}
