//! The control socket: one JSON request and one JSON answer per connection.

use std::{
    fs,
    io::{ErrorKind, Write},
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::UnixStream,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixListener,
};

use super::{Gates, clients::Clients};
use crate::{activity::Target, admission::TICK, daemon::runtime::ACCEPT_RETRY};

const PATIENCE: Duration = Duration::from_secs(15);
const MAX_REQUEST_BYTES: u64 = 4096;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    /// Gives a [`Snapshot`](crate::snapshot::Snapshot).
    Status,
    /// Gives that, and a [`Crowd`](crate::snapshot::Crowd) for each of its gates.
    Top,
    Set {
        gate: Option<String>,
        settings: Vec<(String, String)>,
    },
    Reload,
    /// Gives the history's [`Entry`](crate::explain::Entry)s, the newest first.
    Why,
    Throttle {
        gate: Option<String>,
        target: Target,
        /// None lifts it.
        limit: Option<u32>,
        span: Duration,
    },
}

pub(in crate::daemon) struct Server {
    listener: UnixListener,
    path: PathBuf,
}

impl Server {
    pub fn bind(path: &Path) -> Result<Self> {
        let shown = path.display();
        if let Ok(existing) = fs::symlink_metadata(path) {
            ensure!(
                existing.file_type().is_socket(),
                "{shown} is not a socket; choose another --control-socket"
            );
            ensure!(
                !is_served(path),
                "another daemon listens on {shown}; stop it, or choose another --control-socket"
            );
            fs::remove_file(path)?;
        }
        let bind = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            socket.bind(&SockAddr::unix(path)?)?;
            // Before anybody can connect.
            fs::set_permissions(path, fs::Permissions::from_mode(0o660))?;
            socket.listen(1024)?;
            UnixListener::from_std(socket.into())
        };
        Ok(Self {
            listener: bind()
                .with_context(|| format!("cannot create the control socket {shown}"))?,
            path: path.into(),
        })
    }

    pub async fn serve(&self, gates: Gates) {
        let mut clients = Clients::default();
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => clients.serve(PATIENCE, answer(stream, gates.clone())).await,
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn answer(mut stream: tokio::net::UnixStream, gates: Gates) -> Result<()> {
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_line(&mut line).await?;
    let request = serde_json::from_str(&line)?;
    let answer =
        serde_json::to_vec(&carry_out(&request, &gates).map_err(|error| format!("{error:#}")))?;
    if matches!(request, Request::Set { .. } | Request::Reload | Request::Throttle { .. }) {
        // By then every thread has taken up the change.
        tokio::time::sleep(2 * TICK).await;
    }
    Ok(stream.write_all(&answer).await?)
}

fn carry_out(request: &Request, gates: &Gates) -> Result<serde_json::Value> {
    let mut gates = gates.lock().unwrap();
    Ok(match request {
        Request::Status => serde_json::to_value(gates.snapshot()),
        Request::Top => serde_json::to_value(gates.top()),
        Request::Set { gate, settings } => {
            serde_json::to_value(gates.set(gate.as_deref(), settings)?)
        }
        Request::Reload => serde_json::to_value(gates.reload().context("the old config stays")?),
        Request::Why => serde_json::to_value(gates.why()),
        Request::Throttle { gate, target, limit, span } => {
            serde_json::to_value(gates.throttle(gate.as_deref(), target, *limit, *span)?)
        }
    }?)
}

pub fn is_served(path: &Path) -> bool {
    UnixStream::connect(path).is_ok()
}

/// Asks a running daemon.
pub fn ask<T: DeserializeOwned>(path: &Path, request: &Request) -> Result<T> {
    let (shown, line) = (path.display(), serde_json::to_string(request)?);
    ensure!(
        (line.len() as u64) < MAX_REQUEST_BYTES,
        "the names and values are too long; together they may have about {MAX_REQUEST_BYTES} bytes"
    );
    let mut stream = UnixStream::connect(path).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("you may not use {shown}; run this as root, or join the daemon's group"),
        _ => anyhow!("no daemon listens on {shown}; start one with `dbweir run`, or name its --control-socket"),
    })?;
    stream.set_read_timeout(Some(PATIENCE))?;
    writeln!(stream, "{line}")?;
    match serde_json::from_reader::<_, Result<T, String>>(std::io::BufReader::new(stream)) {
        Ok(answer) => answer.map_err(anyhow::Error::msg),
        Err(error) if error.is_data() => {
            bail!("the daemon on {shown} is of another version; restart it")
        }
        Err(_) => bail!("the daemon on {shown} does not answer; check its log, and restart it"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_is_too_long_is_not_blamed_on_the_daemon() {
        let request = Request::Set { gate: Some("a".repeat(5000)), settings: Vec::new() };
        let error = ask::<()>(Path::new("/nowhere"), &request).unwrap_err();
        assert!(error.to_string().contains("too long"), "{error}");
    }
}
