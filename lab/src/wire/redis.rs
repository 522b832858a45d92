//! A client's side of Redis's protocol. A command with quotes is sent inline, as one types it.

use std::io;

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use super::{Refusal, text};

const TOO_MANY: &str = "ERR max number of clients reached";

/// Returns the values of the reply, with arrays flattened and nulls left out.
pub async fn ask(stream: &mut BufReader<TcpStream>, command: &str) -> io::Result<Vec<String>> {
    stream.write_all(encode(command).as_bytes()).await?;
    let (mut values, mut expected) = (Vec::new(), 1_u64);
    while expected > 0 {
        expected -= 1;
        let mut line = String::new();
        stream.read_line(&mut line).await?;
        match line.trim_end().split_at_checked(1).ok_or(io::ErrorKind::UnexpectedEof)? {
            ("-", TOO_MANY) => return Err(Refusal::error(TOO_MANY)),
            ("-", error) => return Err(io::Error::other(error)),
            ("+" | ":", value) => values.push(value.into()),
            ("*" | "$", "-1") => {}
            ("*", count) => expected += length(count)?,
            ("$", bytes) => {
                let mut value = Vec::new();
                (&mut *stream).take(length(bytes)?).read_to_end(&mut value).await?;
                stream.read_exact(&mut [0; 2]).await?;
                values.push(text(&value));
            }
            _ => return Err(io::Error::other("the reply is not Redis's")),
        }
    }
    Ok(values)
}

fn encode(command: &str) -> String {
    if command.contains('\'') {
        return format!("{command}\r\n");
    }
    let words =
        Vec::from_iter(command.split(' ').map(|word| format!("${}\r\n{word}\r\n", word.len())));
    format!("*{}\r\n{}", words.len(), words.concat())
}

fn length(digits: &str) -> io::Result<u64> {
    digits.parse::<u32>().map(u64::from).map_err(io::Error::other)
}
