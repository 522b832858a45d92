//! Netlink questions. The kernel has its answer ready by the end of the call that asks.

use std::io::{self, Read};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use nix::libc;
use socket2::{Domain, Socket, Type};

/// The most that the kernel sends at once.
const MAX_DATAGRAM: usize = 32 << 10;

pub trait Message: NetlinkSerializable + NetlinkDeserializable {}
impl<M: NetlinkSerializable + NetlinkDeserializable> Message for M {}

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Netlink {
    /// In the calling thread's network namespace.
    pub fn open(protocol: libc::c_int) -> io::Result<Self> {
        let domain = Domain::from(libc::AF_NETLINK);
        let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol.into()))?;
        Ok(Self { socket, buffer: vec![0; MAX_DATAGRAM] })
    }

    /// None if the answer is an error.
    pub fn ask<M: Message>(&mut self, question: M) -> Option<M> {
        self.exchange(question, NLM_F_REQUEST).ok()?.pop()
    }

    pub fn dump<M: Message>(&mut self, question: M) -> io::Result<Vec<M>> {
        self.exchange(question, NLM_F_REQUEST | NLM_F_DUMP)
    }

    fn exchange<M: Message>(&mut self, question: M, flags: u16) -> io::Result<Vec<M>> {
        let mut message =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(question));
        message.header.flags = flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.socket.send(&bytes)?;

        let mut answers = Vec::new();
        loop {
            let size = self.socket.read(&mut self.buffer)?;
            let mut rest = &self.buffer[..size];
            while !rest.is_empty() {
                let NetlinkMessage { header, payload, .. } =
                    NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
                rest = rest.get(header.length.next_multiple_of(4) as usize..).unwrap_or_default();
                match payload {
                    NetlinkPayload::InnerMessage(answer) => answers.push(answer),
                    NetlinkPayload::Error(error) => return Err(error.to_io()),
                    _ => return Ok(answers),
                }
                if flags & NLM_F_DUMP == 0 {
                    return Ok(answers);
                }
            }
        }
    }
}
