//! What the gate knows of each protocol: is this reply idle, and how is a client refused?

pub mod http;
pub mod mysql;
pub mod postgres;
pub mod redis;
pub mod tcp;
pub mod tls;

use crate::segment::{Packet, Segment};

/// One protocol. To add another, implement this in a file of its own and list it below.
pub trait Wire {
    const FACTS: Facts;

    /// Takes the next bytes that the server sent.
    fn read(_reader: &mut Reader, _reply: &Payload<impl Packet + ?Sized>) -> Status {
        Status::Answered
    }

    /// Takes bytes that the client sent before it had logged in.
    /// True if they are a plaintext login that may be the retry of one that was refused under TLS.
    fn read_login(_reader: &mut Reader, _request: &Payload<impl Packet + ?Sized>) -> bool {
        false
    }

    /// What a request is for. Under TLS there is no `request` to read, only its `len`.
    fn intent(_len: u32, _request: Option<&Payload<impl Packet + ?Sized>>) -> Intent {
        Intent::Work
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub name: &'static str,
    /// The server tells when it is idle, so requests can be parked.
    pub parks_requests: bool,
    pub refusal: Refusal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Reset,
    AtOnce(&'static [u8]),
    /// Once the client has spoken, and not in TLS.
    InReply(&'static [u8]),
    /// PostgreSQL's clients must first be talked through their encryption.
    Negotiated,
}

macro_rules! protocols {
    ($first:ident: $first_wire:ty, $($protocol:ident: $wire:ty),*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Protocol {
            $first,
            $($protocol),*
        }

        impl Protocol {
            pub const ALL: &[Self] = &[Self::$first, $(Self::$protocol),*];

            pub(crate) fn from_number(number: u64) -> Self {
                $(if number == Self::$protocol as u64 {
                    return Self::$protocol;
                })*
                Self::$first
            }
        }

        protocols!(@dispatch $first: $first_wire, $($protocol: $wire),*);
    };
    (@dispatch $($protocol:ident: $wire:ty),*) => {
        impl Protocol {
            pub fn facts(self) -> Facts {
                match self {
                    $(Self::$protocol => <$wire>::FACTS),*
                }
            }

            pub fn read(self, reader: &mut Reader, reply: &Payload<impl Packet + ?Sized>) -> Status {
                match self {
                    $(Self::$protocol => <$wire>::read(reader, reply)),*
                }
            }

            pub fn read_login(self, reader: &mut Reader, request: &Payload<impl Packet + ?Sized>) -> bool {
                match self {
                    $(Self::$protocol => <$wire>::read_login(reader, request)),*
                }
            }

            pub fn intent(self, request: &Payload<impl Packet + ?Sized>, tls: Option<tls::Overhead>) -> Intent {
                if tls.is_some() && tls::is_alert(request) {
                    return Intent::Goodbye;
                }
                let len = tls.map_or(request.len, |overhead| overhead.plaintext_len(request));
                let request = tls.is_none().then_some(request);
                match self {
                    $(Self::$protocol => <$wire>::intent(len, request)),*
                }
            }
        }
    };
}

protocols!(Postgres: postgres::Postgres, Mysql: mysql::Mysql, Redis: redis::Redis, Http: http::Http, Tcp: tcp::Tcp);

/// What a client's request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Work,
    /// It ends the session. That frees a backend, so it never waits.
    Goodbye,
    /// It has no reply, and changes nothing that the gate knows.
    Silent,
    /// It may cancel another session's statement.
    MayCancel,
}

/// Where the server stands at the end of some reply bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    /// In the middle of a reply, or not understood.
    Other,
    /// It has answered, and the session is outside a transaction.
    Idle,
    /// It has answered a bare BEGIN.
    Begun,
    /// It has answered, and the session is or may be in a transaction.
    InTransaction,
    /// It has answered, and the session stands where it did before the request.
    Unchanged,
    /// It has answered, but may be in a transaction. The slot is freed, and the next request passes.
    Failed,
    /// It has said something, in a protocol that tells nothing of the session.
    Answered,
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

    fn byte(&self, offset: u32) -> Option<u8> {
        if offset < self.len { self.packet.read(self.at + offset).map(|[byte]| byte) } else { None }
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

#[cfg(test)]
impl Payload<'_, [u8]> {
    /// `packet` is the margin and the payload.
    fn after_margin(packet: &[u8]) -> Payload<'_, [u8]> {
        Payload { packet, at: MARGIN, len: packet.len() as u32 - MARGIN }
    }
}
