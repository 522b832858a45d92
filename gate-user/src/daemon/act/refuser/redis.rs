//! Refuses a Redis client's first command, but answers a `PING`.
//!
//! That is the truth, since the gate sheds only while the server answers. Sentinel would take any
//! error for a master that is down, and a replica says what it is only after its `PING`.

use std::{io, time::Duration};

use gate_common::wire::tls::HANDSHAKE;
use tokio::{
    io::{
        AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
        BufReader,
    },
    time::timeout,
};

use super::{Outcome, TO_SPEAK};

/// A replica connects from a timer that runs once a second.
const REPLICA_RETRY: Duration = Duration::from_secs(1);
/// No client is heard out for longer than this.
const MAX_BYTES: u64 = 16 << 10;
const MAX_COMMANDS: usize = 64;
/// Every command that matters here is as short.
const MAX_WORDS: usize = 4;

#[derive(Debug, PartialEq, Eq)]
enum Command {
    Ping,
    Auth,
    NameSentinel,
    Replicate,
    Other,
}

pub async fn refuse(stream: impl AsyncRead + AsyncWrite + Unpin, refusal: &[u8]) -> Outcome {
    let (reader, mut writer) = tokio::io::split(stream);
    let mut reader = BufReader::with_capacity(512, reader.take(MAX_BYTES));
    let mut has_answered = false;
    let dialogue = async {
        if reader.fill_buf().await?.first().is_none_or(|&byte| byte == HANDSHAKE) {
            return Ok(Outcome::Untold);
        }
        let mut is_sentinel = false;
        for _ in 0..MAX_COMMANDS {
            let command = read_command(&mut reader).await?;
            writer.write_all(if command == Command::Ping { b"+PONG\r\n" } else { refusal }).await?;
            // Both a replica and Sentinel send more without waiting for the answer to their AUTH.
            let more_follows = has_answered || !reader.buffer().is_empty();
            has_answered = true;
            match command {
                Command::Replicate => return Ok(Outcome::ToldReplica(REPLICA_RETRY)),
                Command::NameSentinel => is_sentinel = true,
                Command::Ping => {}
                Command::Auth if more_follows => {}
                _ if is_sentinel => {}
                _ => break,
            }
        }
        io::Result::Ok(Outcome::Told)
    };
    match timeout(TO_SPEAK, dialogue).await {
        Ok(Ok(outcome)) => outcome,
        _ if has_answered || writer.write_all(refusal).await.is_ok() => Outcome::Told,
        _ => Outcome::Untold,
    }
}

/// Reads no more of a command than it takes to know that it is of no interest.
async fn read_command(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Command> {
    let first = read_line(reader).await?;
    let words = match first.strip_prefix('*').map(str::parse) {
        None => first.split(' ').map(String::from).collect(),
        Some(Ok(count @ ..=MAX_WORDS)) => {
            let mut words = Vec::new();
            for _ in 0..count {
                let _length = read_line(reader).await?;
                words.push(read_line(reader).await?);
            }
            words
        }
        Some(_) => Vec::new(),
    };
    Ok(match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["ping"] => Command::Ping,
        ["auth", ..] => Command::Auth,
        ["client", "setname", name] if name.starts_with("sentinel-") => Command::NameSentinel,
        ["replconf" | "psync" | "sync", ..] => Command::Replicate,
        _ => Command::Other,
    })
}

/// In lower case. A value with a line break in it is misread, and then only refused.
async fn read_line(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<String> {
    let mut line = Vec::new();
    if reader.read_until(b'\n', &mut line).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(String::from_utf8_lossy(&line).trim_end().to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dialogue(commands: &[&str]) -> (Outcome, String) {
        let encode = |command: &&str| {
            let words = command.split(' ').map(|word| format!("${}\r\n{word}\r\n", word.len()));
            format!("*{}\r\n{}", words.clone().count(), String::from_iter(words))
        };
        let (sent, mut heard) = (String::from_iter(commands.iter().map(encode)), Vec::new());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let outcome =
            runtime.block_on(refuse(tokio::io::join(sent.as_bytes(), &mut heard), b"no "));
        (outcome, String::from_utf8(heard).unwrap().replace("\r\n", " "))
    }

    #[test]
    fn an_application_is_refused_once() {
        for first in ["GET a", "HELLO 3 AUTH user secret", "CLIENT SETNAME web", "PING echo"] {
            assert_eq!(dialogue(&[first, "PING"]), (Outcome::Told, "no ".into()));
        }
        assert_eq!(dialogue(&["ping", "GET a", "GET b"]).1, "+PONG no ");
    }

    #[test]
    fn sentinel_hears_a_pong_to_each_ping() {
        let said = ["AUTH secret", "CLIENT SETNAME sentinel-0a1b-cmd", "PING", "INFO", "PING"];
        assert_eq!(dialogue(&said).1, "no no +PONG no +PONG ");
    }

    #[test]
    fn a_replica_is_recognised() {
        let said = ["PING", "AUTH user secret", "REPLCONF listening-port 6380"];
        assert_eq!(dialogue(&said).0, Outcome::ToldReplica(REPLICA_RETRY));
    }
}
