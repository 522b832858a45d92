//! A client of any server: it sends a line, and takes the first bytes to come for the answer.

use std::{io, net::SocketAddr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Refusal, text};

pub async fn dial(server: SocketAddr) -> io::Result<TcpStream> {
    let socket = crate::client::dialling::connect(server).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

pub async fn ask(stream: &mut TcpStream, line: &str) -> io::Result<String> {
    stream.write_all(format!("{line}\n").as_bytes()).await.map_err(Refusal::if_reset)?;
    let mut answer = Vec::with_capacity(4096);
    match stream.read_buf(&mut answer).await.map_err(Refusal::if_reset)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(text(&answer)),
    }
}
