//! A client's side of MySQL's protocol: `mysql_native_password`, and text or prepared queries.

use std::{error::Error, fmt, io, net::SocketAddr};

use bytes::{Buf, BufMut, Bytes};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::{
    Refusal, tcp, text,
    tls::{Stream, Tls},
};

const OK: u8 = 0x00;
const NULL: u8 = 0xfb;
const EOF: u8 = 0xfe;
const ERR: u8 = 0xff;

const QUIT: u8 = 0x01;
const QUERY: u8 = 0x03;
const PREPARE: u8 = 0x16;
const EXECUTE: u8 = 0x17;
const CLOSE: u8 = 0x19;

const WITH_DATABASE: u32 = 1 << 3;
const PROTOCOL_41: u32 = 1 << 9;
const SSL: u32 = 1 << 11;
const TRANSACTIONS: u32 = 1 << 13;
const SECURE_CONNECTION: u32 = 1 << 15;
const PLUGIN_AUTH: u32 = 1 << 19;

const NATIVE_PASSWORD: &[u8] = b"mysql_native_password\0";
/// The type of a parameter.
const STRING: [u8; 2] = [0xfd, 0];

const UTF8MB4: u8 = 45;
const MAX_PACKET: u32 = 0xff_ffff;
const TOO_MANY_CONNECTIONS: u16 = 1040;
const INTERRUPTED: u16 = 1317;

/// An ERR packet. It travels inside an [`io::Error`].
#[derive(Debug)]
pub struct ServerError {
    code: u16,
    message: String,
}

impl ServerError {
    pub fn inside(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    pub fn is_kill(&self) -> bool {
        self.code == INTERRUPTED
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ERROR {}: {}", self.code, self.message)
    }
}

impl Error for ServerError {}

#[derive(Clone, Debug)]
pub struct Target {
    pub address: SocketAddr,
    pub user: String,
    /// Either of these may be empty.
    pub database: String,
    pub password: String,
    pub tls: Option<Tls>,
}

pub struct Connection {
    stream: BufReader<Box<dyn Stream>>,
}

impl Connection {
    pub async fn open(target: &Target) -> io::Result<Self> {
        let mut socket = tcp::dial(target.address).await?;
        let greeting = receive(&mut socket).await?;
        let salt =
            salt(&greeting).ok_or_else(|| io::Error::other("the greeting is not MySQL's"))?;

        let mut login = Vec::new();
        let encryption = if target.tls.is_some() { SSL } else { 0 };
        login.put_u32_le(
            WITH_DATABASE
                | PROTOCOL_41
                | TRANSACTIONS
                | SECURE_CONNECTION
                | PLUGIN_AUTH
                | encryption,
        );
        login.put_u32_le(MAX_PACKET);
        login.put_u8(UTF8MB4);
        login.put_bytes(0, 23);
        let (stream, sequence): (Box<dyn Stream>, _) = match &target.tls {
            Some(tls) => {
                send(&mut socket, 1, &login).await?;
                (Box::new(tls.handshake(socket).await?), 2)
            }
            None => (Box::new(socket), 1),
        };

        let first = proof(&target.password, &salt);
        let (user, database) = (target.user.as_bytes(), target.database.as_bytes());
        login.extend(
            [user, &[0, first.len() as u8], &first, database, &[0], NATIVE_PASSWORD].concat(),
        );
        let mut stream = BufReader::new(stream);
        send(&mut stream, sequence, &login).await?;
        let mut answer = receive(&mut stream).await?;
        // An account with another plugin is asked again. Without a password, all take the same answer.
        if answer.first() == Some(&EOF) && target.password.is_empty() {
            send(&mut stream, sequence + 2, &[]).await?;
            answer = receive(&mut stream).await?;
        }
        match answer.first() {
            Some(&OK) => Ok(Self { stream }),
            _ => Err(io::Error::other("only mysql_native_password is spoken")),
        }
    }

    /// Returns the rows, with `|` between columns.
    pub async fn ask(&mut self, sql: &str) -> io::Result<Vec<String>> {
        send(&mut self.stream, 0, &[&[QUERY], sql.as_bytes()].concat()).await?;
        self.rows().await?.into_iter().map(row).collect()
    }

    /// Prepares, executes and closes it, as go-sql-driver does each query. A value has under 251 bytes.
    pub async fn execute(&mut self, sql: &str, values: &[String]) -> io::Result<()> {
        send(&mut self.stream, 0, &[&[PREPARE], sql.as_bytes()].concat()).await?;
        let prepared = receive(&mut self.stream).await?;
        let (id, counts) = (&prepared[1..5], &prepared[5..9]);
        for _definitions in counts.chunks(2).filter(|&count| count != [0, 0]) {
            self.until_eof().await?;
        }
        // No cursor, one iteration, no nulls, and then the values' types.
        let mut request = [&[EXECUTE], id, &[0, 1, 0, 0, 0]].concat();
        if !values.is_empty() {
            request.extend(
                [vec![0; values.len().div_ceil(8)], vec![1], STRING.repeat(values.len())].concat(),
            );
            request
                .extend(values.iter().flat_map(|it| [&[it.len() as u8], it.as_bytes()].concat()));
        }
        send(&mut self.stream, 0, &request).await?;
        let rows = self.rows().await;
        send(&mut self.stream, 0, &[&[CLOSE], id].concat()).await.and(rows.map(drop))
    }

    async fn rows(&mut self) -> io::Result<Vec<Bytes>> {
        if receive(&mut self.stream).await?.first() == Some(&OK) {
            return Ok(Vec::new());
        }
        let _columns = self.until_eof().await?;
        self.until_eof().await
    }

    pub async fn close(mut self) -> io::Result<()> {
        send(&mut self.stream, 0, &[QUIT]).await
    }

    async fn until_eof(&mut self) -> io::Result<Vec<Bytes>> {
        let mut packets = Vec::new();
        loop {
            match receive(&mut self.stream).await? {
                packet if matches!(*packet, [EOF, _, _, _, _]) => return Ok(packets),
                packet => packets.push(packet),
            }
        }
    }
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), sequence: u8, body: &[u8]) -> io::Result<()> {
    let [low, middle, high, ..] = body.len().to_le_bytes();
    stream.write_all(&[&[low, middle, high, sequence], body].concat()).await?;
    stream.flush().await
}

/// An ERR packet becomes the error.
async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Bytes> {
    let mut body = vec![0; (stream.read_u32_le().await? & MAX_PACKET) as usize];
    stream.read_exact(&mut body).await?;
    let [ERR, low, high, ref message @ ..] = body[..] else { return Ok(body.into()) };
    let said = ServerError { code: u16::from_le_bytes([low, high]), message: text(message) };
    Err(match said.code {
        TOO_MANY_CONNECTIONS => Refusal::error(said.to_string()),
        _ => io::Error::other(said),
    })
}

/// It comes in two parts, at fixed distances from the end of the server's version.
fn salt(greeting: &[u8]) -> Option<Vec<u8>> {
    let rest = &greeting[greeting.iter().position(|&byte| byte == 0)? + 1..];
    Some([rest.get(4..12)?, rest.get(31..43)?].concat())
}

fn proof(password: &str, salt: &[u8]) -> Vec<u8> {
    if password.is_empty() {
        return Vec::new();
    }
    let sha1 = |bytes: &[u8]| digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes).as_ref().to_vec();
    let hash = sha1(password.as_bytes());
    let mask = sha1(&[salt, &sha1(&hash)].concat());
    hash.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
}

fn row(mut packet: Bytes) -> io::Result<String> {
    let mut values = Vec::new();
    while packet.has_remaining() {
        let length = match packet.get_u8() {
            NULL => 0,
            0xfc => packet.try_get_uint_le(2)?,
            0xfd => packet.try_get_uint_le(3)?,
            short => short.into(),
        } as usize;
        values.push(text(packet.get(..length).ok_or(io::ErrorKind::InvalidData)?));
        packet.advance(length);
    }
    Ok(values.join("|"))
}
