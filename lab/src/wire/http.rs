//! A client's side of HTTP/1, for one request on a connection.

use std::io;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Refusal, text};

/// Returns the body as it was sent.
pub async fn get(stream: &mut TcpStream, path: &str) -> io::Result<String> {
    let host = stream.peer_addr()?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response).await?;
    let response = text(&response);
    let (head, body) = response.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    let (_version, status) =
        head.lines().next().and_then(|line| line.split_once(' ')).unwrap_or_default();
    match status {
        _ if status.starts_with('2') => Ok(body.into()),
        _ if status.starts_with("503") => Err(Refusal::error(status)),
        _ => Err(io::Error::other(format!("the status is {status:?}"))),
    }
}
