//! A connection on the server's Unix socket, on `mysql_common`'s packets and logins.
//!
//! The clients that are built on that crate neither check their peer before they send a password,
//! nor send a request before the last has been answered.

use std::{
    io::{ErrorKind, Read, Write},
    mem,
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use bytes::BytesMut;
use mysql_common::{
    auth::plugins::{self, ChallengeResponsePlugin},
    constants::{CapabilityFlags, Command},
    io::ParseBuf,
    packets::{AuthPlugin, AuthSwitchRequest, ErrPacket, HandshakePacket, HandshakeResponse},
    proto::{
        MySerialize,
        codec::{ChunkDecoder, ChunkInfo, packet_to_chunks},
    },
};

use super::account::Account;

/// A server that is overloaded is slow to greet.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PACKET: u32 = 1 << 20;
/// A login takes up to four: a change of method, its challenge, the password and the answer.
const MAX_LOGIN_ROUNDS: usize = 8;
const CAPABILITIES: CapabilityFlags =
    CapabilityFlags::CLIENT_PROTOCOL_41.union(CapabilityFlags::CLIENT_SECURE_CONNECTION);
const CLOSED: &str = "the server has closed the daemon's connection";

// A packet's first byte.
const OK: u8 = 0x00;
const MORE_DATA: u8 = 0x01;
const EOF: u8 = 0xfe;
const ERR: u8 = 0xff;

pub struct Connection {
    socket: UnixStream,
    decoder: ChunkDecoder,
    received: BytesMut,
    /// The start of a packet.
    packet: Vec<u8>,
    /// The number of the last packet that came.
    sequence: u8,
}

impl Connection {
    /// The peer must be known to be the server, since it may be sent the password.
    pub fn new(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let (decoder, received, packet) = Default::default();
        Ok(Self { socket, decoder, received, packet, sequence: 0 })
    }

    pub fn greeting(&mut self) -> Result<HandshakePacket<'static>> {
        let packet = self.receive_with(CapabilityFlags::empty())?;
        Ok(ParseBuf(&packet).parse::<HandshakePacket>(())?.into_owned())
    }

    pub fn log_in(&mut self, greeting: &HandshakePacket, account: &Account) -> Result<()> {
        let login = Login { account, scramble: &greeting.nonce() };
        let named = greeting.auth_plugin().unwrap_or(AuthPlugin::MysqlNativePassword);
        let mut plugin = named.init()?;
        let mut response = Vec::new();
        HandshakeResponse::new(
            plugin.run(login, login.scramble)?.data(),
            greeting.server_version_parsed().unwrap_or_default(),
            Some(account.user.as_bytes()),
            None::<&[u8]>,
            Some(named),
            CAPABILITIES,
            None,
            MAX_PACKET,
        )
        .serialize(&mut response);
        self.send(1, [&response])?;
        for _ in 0..MAX_LOGIN_ROUNDS {
            let packet = self.receive()?;
            let step = match &*packet {
                [OK, ..] => return Ok(()),
                [MORE_DATA, challenge @ ..] => plugin.run(login, challenge)?,
                _ => {
                    let switch: AuthSwitchRequest = ParseBuf(&packet).parse(())?;
                    plugin = switch.auth_plugin().init()?;
                    plugin.run(login, switch.plugin_data())?
                }
            };
            self.send(self.sequence.wrapping_add(1), step.data())?;
        }
        bail!("its login does not come to an end")
    }

    /// The rows as they are sent, each value behind its length.
    pub fn query(&mut self, sql: &str) -> Result<Vec<String>> {
        self.start([sql.into()])?;
        let mut rows = Vec::new();
        let mut parts_left = if self.receive()?.first() == Some(&OK) { 0 } else { 2 };
        while parts_left > 0 {
            match &*self.receive()? {
                [EOF, _, _, _, _] => parts_left -= 1,
                row if parts_left == 1 => rows.push(String::from_utf8_lossy(row).into_owned()),
                _column => {}
            }
        }
        Ok(rows)
    }

    /// From now on nothing waits for the server.
    pub fn stop_waiting(&self) -> Result<()> {
        Ok(self.socket.set_nonblocking(true)?)
    }

    pub fn start(&mut self, statements: impl IntoIterator<Item = String>) -> Result<()> {
        let request = |sql: String| [&[Command::COM_QUERY as u8], sql.as_bytes()].concat();
        self.send(0, statements.into_iter().map(request))
    }

    /// None if no whole packet has come in time.
    pub fn next_packet(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let max = MAX_PACKET as usize;
            if let Some(ChunkInfo::Last(number)) =
                self.decoder.decode(&mut self.received, &mut self.packet, max)?
            {
                self.sequence = number;
                return Ok(Some(mem::take(&mut self.packet)));
            }
            let mut bytes = [0; 4096];
            match self.socket.read(&mut bytes).map_err(|error| error.kind()) {
                Ok(length @ 1..) => self.received.extend_from_slice(&bytes[..length]),
                Err(ErrorKind::WouldBlock) => return Ok(None),
                Err(ErrorKind::Interrupted) => {}
                _ => bail!(CLOSED),
            }
        }
    }

    fn receive(&mut self) -> Result<Vec<u8>> {
        self.receive_with(CAPABILITIES)
    }

    /// An error from the server becomes the error. Its form depends on what has been agreed.
    fn receive_with(&mut self, capabilities: CapabilityFlags) -> Result<Vec<u8>> {
        let packet = self.next_packet()?.context("it does not answer")?;
        if packet.first() == Some(&ERR) {
            bail!("{}", ParseBuf(&packet).parse::<ErrPacket>(capabilities)?);
        }
        Ok(packet)
    }

    /// In one write, so that the server wakes once.
    fn send(&mut self, number: u8, all: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<()> {
        let mut bytes = BytesMut::new();
        for packet in all {
            packet_to_chunks(number, &mut packet.as_ref(), &mut bytes);
        }
        self.socket.write_all(&bytes).context(CLOSED)
    }
}

impl Drop for Connection {
    /// Without a goodbye, the server logs an aborted connection.
    fn drop(&mut self) {
        let _ = self.send(0, [[Command::COM_QUIT as u8]]);
    }
}

#[derive(Clone, Copy)]
struct Login<'l> {
    account: &'l Account,
    scramble: &'l [u8],
}

impl plugins::Context for Login<'_> {
    fn pass(&self) -> &[u8] {
        self.account.password.as_bytes()
    }

    fn scramble(&self) -> &[u8] {
        self.scramble
    }

    fn is_ipc_transport(&self) -> bool {
        true
    }

    fn is_tls_transport(&self) -> bool {
        false
    }

    fn server_key_pem(&self) -> Option<&[u8]> {
        None
    }
}
