//! Takes a PostgreSQL client as far as its StartupMessage, and refuses that. It is never asked
//! for a password.

use std::{io, net::IpAddr};

use gate_common::wire::{
    postgres::{Opening, REFUSAL},
    tls::HANDSHAKE,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::{Instant, timeout_at},
};

use super::{Outcome, RefuserContext, TO_SPEAK};

enum ClientRequest {
    Login,
    Tls,
    /// With the whole CancelRequest.
    Cancel(Vec<u8>),
}

pub async fn refuse(stream: &mut TcpStream, client: IpAddr, context: &RefuserContext) -> Outcome {
    let deadline = Instant::now() + TO_SPEAK;
    let mut stream = BufReader::with_capacity(512, stream);
    let may_encrypt = !context.table.declines_tls();
    let opening = async {
        // Since PostgreSQL 17, a client may begin with the handshake itself.
        if stream.fill_buf().await?.first() == Some(&HANDSHAKE) {
            return Ok(may_encrypt.then_some(ClientRequest::Tls));
        }
        match read_request(&mut stream, may_encrypt).await? {
            ClientRequest::Tls if !context.tls.will_talk_to(client, &context.common) => Ok(None),
            ClientRequest::Tls => stream.write_all(b"S").await.map(|()| Some(ClientRequest::Tls)),
            other => Ok(Some(other)),
        }
    };
    match timeout_at(deadline, opening).await {
        Ok(Ok(Some(ClientRequest::Tls))) => {
            // Boxed, or every client would carry the kilobytes of a TLS session.
            timeout_at(deadline, Box::pin(refuse_encrypted(&mut stream, client, context)))
                .await
                .unwrap_or(Outcome::Untold)
        }
        Ok(Ok(Some(request))) => answer(&mut stream, request).await,
        Ok(Ok(None) | Err(_)) => Outcome::Untold,
        // A silent client may yet read.
        Err(_) => answer(&mut stream, ClientRequest::Login).await,
    }
}

async fn refuse_encrypted(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    client: IpAddr,
    context: &RefuserContext,
) -> Outcome {
    let dialogue = async |stream: &mut _| {
        let request = read_request(stream, false).await?;
        Ok(answer(stream, request).await)
    };
    context.tls.talk(stream, client, &context.common, dialogue).await.unwrap_or(Outcome::Untold)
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
            Opening::Startup => break,
        }
    }
    Ok(ClientRequest::Login)
}

async fn answer(stream: &mut (impl AsyncWrite + Unpin), request: ClientRequest) -> Outcome {
    match request {
        ClientRequest::Cancel(cancel) => Outcome::Forward(cancel),
        _ if stream.write_all(REFUSAL).await.is_ok() && stream.flush().await.is_ok() => {
            Outcome::Told
        }
        _ => Outcome::Untold,
    }
}

#[cfg(test)]
mod fuzz;
