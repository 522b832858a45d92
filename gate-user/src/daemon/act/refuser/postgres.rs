//! Takes a PostgreSQL client as far as its StartupMessage, and refuses that. It is never asked
//! for a password.

mod fallbacks;
mod login;

use std::{
    cell::Cell,
    io,
    net::IpAddr,
    path::Path,
    sync::{MutexGuard, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use gate_common::{
    origin::ClientId,
    time::Nanos,
    wire::{postgres::Opening, tls::HANDSHAKE},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

pub use self::fallbacks::Fallbacks;
use self::{
    fallbacks::{LoginId, RETRY_WITHIN},
    login::Login,
};
use super::{Outcome, RefuserContext, TO_SPEAK, tls::Library};
use crate::{admission::TICK, kernel::clock::Now};

/// A first message's length and its code.
const HEAD_LEN: usize = 8;
/// The server's own limit on a StartupMessage.
const MAX_STARTUP_LEN: usize = 10_000;
/// Generous, because libpq takes a broken handshake as a reason to try plaintext.
const TO_SHAKE_HANDS: Duration = Duration::from_secs(10);
/// The default `wal_retrieve_retry_interval`, and the pause of `pg_receivewal` and `pg_recvlogical`.
const REPLICA_RETRY: Duration = Duration::from_secs(5);

enum ClientRequest {
    Login(Login),
    Tls,
    /// With the whole CancelRequest.
    Cancel(Vec<u8>),
}

/// One shed connection.
pub struct Client<'c> {
    pub address: IpAddr,
    pub id: ClientId,
    /// It is kept from the server's last connections.
    pub for_headroom: bool,
    pub context: &'c RefuserContext,
}

impl Client<'_> {
    pub async fn refuse(&self, stream: &mut TcpStream) -> Outcome {
        let mut stream = BufReader::with_capacity(512, stream);
        let may_encrypt = !self.context.table.declines_tls();
        let opening = async {
            // Since PostgreSQL 17, a client may begin with the handshake itself.
            if stream.fill_buf().await?.first() == Some(&HANDSHAKE) {
                return Ok(None);
            }
            read_request(&mut stream, may_encrypt).await.map(Some)
        };
        match timeout(TO_SPEAK, opening).await {
            Ok(Ok(None)) if may_encrypt => self.refuse_encrypted(&mut stream, b"").await,
            Ok(Ok(Some(ClientRequest::Tls))) => {
                self.fallbacks().asked_for_tls(self.id, Instant::now());
                let outcome = self.refuse_encrypted(&mut stream, b"S").await;
                if outcome == Outcome::Untold {
                    self.may_retry(None);
                }
                outcome
            }
            Ok(Ok(Some(request))) => self.answer(&mut stream, request, None).await,
            Ok(Ok(None) | Err(_)) => Outcome::Untold,
            // A silent client may yet read.
            Err(_) => self.answer(&mut stream, ClientRequest::Login(Login::default()), None).await,
        }
    }

    /// The client is about to be reset before it has said anything.
    pub fn goes_unheard(&self) {
        if self.fallbacks().uses_tls(self.id, Instant::now()) {
            self.may_retry(None);
        }
    }

    async fn refuse_encrypted(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        go_ahead: &[u8],
    ) -> Outcome {
        let RefuserContext { tls, common, .. } = self.context;
        // The last moment for a reset: one after the go-ahead would send libpq to plaintext.
        let Some(turn) = tls.wait_for_turn(self.address, common).await else {
            return Outcome::Untold;
        };
        if stream.write_all(go_ahead).await.is_err() {
            return Outcome::Untold;
        }
        let dialogue = async |stream: &mut _, library| {
            let request = read_request(stream, false).await?;
            Ok(self.answer(stream, request, Some(library)).await)
        };
        // Boxed, or every client would carry the kilobytes of a TLS session.
        let talk = Box::pin(turn.talk(stream, common, dialogue));
        timeout(TO_SHAKE_HANDS, talk).await.ok().flatten().unwrap_or(Outcome::Untold)
    }

    async fn answer(
        &self,
        stream: &mut (impl AsyncWrite + Unpin),
        request: ClientRequest,
        tls: Option<Library>,
    ) -> Outcome {
        let login = match request {
            ClientRequest::Login(login) => login,
            ClientRequest::Cancel(cancel) => return Outcome::Forward(cancel),
            ClientRequest::Tls => return Outcome::Untold,
        };
        let is_standby = self.context.role.is_standby(self.context.common.server_pid.load(Relaxed));
        match tls {
            None => self.fallbacks().refused_in_plaintext(self.id, login.id(), Instant::now()),
            // These drivers take the refusal as final, but for libpq 13 on a standby.
            Some(Library::OpenSslOrJava) if !is_standby => {}
            Some(_) => self.may_retry(Some(login.id())),
        }
        let refusal = login.refusal(tls.is_some(), is_standby, self.for_headroom);
        match stream.write_all(&refusal).await.is_ok() && stream.flush().await.is_ok() {
            true if login.is_replica() => Outcome::ToldReplica(REPLICA_RETRY),
            true => Outcome::Told,
            false => Outcome::Untold,
        }
    }

    fn may_retry(&self, login: Option<LoginId>) {
        let now = Now::read();
        self.fallbacks().may_retry(self.id, login, now.instant);
        self.context.table.check_logins_until(Nanos(now.stamp.0 + RETRY_WITHIN.as_nanos() as u64));
    }

    fn fallbacks(&self) -> MutexGuard<'_, Fallbacks> {
        self.context.common.fallbacks.lock().unwrap()
    }
}

/// The login of a StartupMessage.
pub fn login_id(message: &[u8]) -> LoginId {
    Login::new(message.get(HEAD_LEN..).unwrap_or_default().into()).id()
}

/// Declines encryption that is not to be had, until the client asks for something else.
async fn read_request(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    may_encrypt: bool,
) -> io::Result<ClientRequest> {
    // GSS, then TLS, then what it came for.
    for _ in 0..3 {
        let mut head = [0; HEAD_LEN];
        stream.read_exact(&mut head).await?;
        match Opening::parse(head) {
            Opening::SslRequest if may_encrypt => return Ok(ClientRequest::Tls),
            Opening::SslRequest | Opening::GssRequest => stream.write_all(b"N").await?,
            Opening::CancelRequest(rest) => {
                let mut cancel = head.to_vec();
                cancel.resize(head.len() + rest, 0);
                stream.read_exact(&mut cancel[head.len()..]).await?;
                return Ok(ClientRequest::Cancel(cancel));
            }
            Opening::Startup => {
                let len = (u64::from_be_bytes(head) >> 32) as usize;
                if !(head.len()..=MAX_STARTUP_LEN).contains(&len) {
                    break;
                }
                let mut parameters = vec![0; len - head.len()];
                stream.read_exact(&mut parameters).await?;
                return Ok(ClientRequest::Login(Login::new(parameters)));
            }
        }
    }
    Ok(ClientRequest::Login(Login::default()))
}

/// Whether the server is a standby, and when that was found. A storm need not ask each time.
#[derive(Default)]
pub struct Role(Cell<Option<(bool, Instant)>>);

impl Role {
    /// The server runs in its data directory, and removes this file when it is promoted.
    fn is_standby(&self, postmaster: i32) -> bool {
        let known = self.0.get().filter(|(_, at)| at.elapsed() < TICK).unwrap_or_else(|| {
            (Path::new(&format!("/proc/{postmaster}/cwd/standby.signal")).exists(), Instant::now())
        });
        self.0.set(Some(known));
        known.0
    }
}

#[cfg(test)]
mod fuzz;
