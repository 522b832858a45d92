//! Takes a PostgreSQL client as far as its StartupMessage, and refuses that. It is never asked
//! for a password.

mod login;

use std::{io, net::IpAddr, path::Path, sync::atomic::Ordering::Relaxed, time::Duration};

use gate_common::wire::{postgres::Opening, tls::HANDSHAKE};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use self::login::Login;
use super::{Outcome, RefuserContext, TO_SPEAK};

/// The server's own limit on a StartupMessage.
const MAX_STARTUP_LEN: usize = 10_000;
/// Generous, because libpq takes a broken handshake as a reason to try plaintext.
const TO_SHAKE_HANDS: Duration = Duration::from_secs(10);

enum ClientRequest {
    Login(Login),
    Tls,
    /// With the whole CancelRequest.
    Cancel(Vec<u8>),
}

pub async fn refuse(stream: &mut TcpStream, client: IpAddr, context: &RefuserContext) -> Outcome {
    let mut stream = BufReader::with_capacity(512, stream);
    let may_encrypt = !context.table.declines_tls();
    let opening = async {
        // Since PostgreSQL 17, a client may begin with the handshake itself.
        if stream.fill_buf().await?.first() == Some(&HANDSHAKE) {
            return Ok(None);
        }
        read_request(&mut stream, may_encrypt).await.map(Some)
    };
    let is_direct = match timeout(TO_SPEAK, opening).await {
        Ok(Ok(None)) if may_encrypt => true,
        Ok(Ok(Some(ClientRequest::Tls))) => false,
        Ok(Ok(Some(request))) => return answer(&mut stream, request, false, context).await,
        Ok(Ok(None) | Err(_)) => return Outcome::Untold,
        // A silent client may yet read.
        Err(_) => {
            let unknown = ClientRequest::Login(Login::default());
            return answer(&mut stream, unknown, false, context).await;
        }
    };
    // The last moment for a reset: one after the `S` would send libpq to plaintext.
    let Some(turn) = context.tls.wait_for_turn(client, &context.common).await else {
        return Outcome::Untold;
    };
    if !is_direct && stream.write_all(b"S").await.is_err() {
        return Outcome::Untold;
    }
    let dialogue = async |stream: &mut _| {
        let request = read_request(stream, false).await?;
        Ok(answer(stream, request, true, context).await)
    };
    // Boxed, or every client would carry the kilobytes of a TLS session.
    let talk = Box::pin(turn.talk(&mut stream, &context.common, dialogue));
    timeout(TO_SHAKE_HANDS, talk).await.ok().flatten().unwrap_or(Outcome::Untold)
}

/// Declines encryption that is not to be had, until the client asks for something else.
async fn read_request(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    may_encrypt: bool,
) -> io::Result<ClientRequest> {
    // GSS, then TLS, then what it came for.
    for _ in 0..3 {
        let mut head = [0; 8];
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

async fn answer(
    stream: &mut (impl AsyncWrite + Unpin),
    request: ClientRequest,
    is_encrypted: bool,
    context: &RefuserContext,
) -> Outcome {
    let login = match request {
        ClientRequest::Login(login) => login,
        ClientRequest::Cancel(cancel) => return Outcome::Forward(cancel),
        ClientRequest::Tls => return Outcome::Untold,
    };
    let refusal = login.refusal(is_encrypted, is_standby(context.common.server_pid.load(Relaxed)));
    let is_sent = stream.write_all(&refusal).await.is_ok() && stream.flush().await.is_ok();
    if is_sent { Outcome::Told } else { Outcome::Untold }
}

/// The server runs in its data directory, and removes this file when it is promoted.
fn is_standby(postmaster: i32) -> bool {
    Path::new(&format!("/proc/{postmaster}/cwd/standby.signal")).exists()
}

#[cfg(test)]
mod fuzz;
