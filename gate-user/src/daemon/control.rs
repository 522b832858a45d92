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
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixListener,
    time::timeout,
};

use super::{ACCEPT_RETRY, Gates};
use crate::snapshot::Snapshot;

const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_REQUEST: u64 = 4096;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Request {
    Status,
}

pub(super) struct Server {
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
            socket.listen(64)?;
            UnixListener::from_std(socket.into())
        };
        Ok(Self {
            listener: bind()
                .with_context(|| format!("cannot create the control socket {shown}"))?,
            path: path.into(),
        })
    }

    pub async fn serve(&self, gates: Gates) {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::spawn(timeout(PATIENCE, answer(stream, gates.clone()))))
                }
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
    BufReader::new((&mut stream).take(LONGEST_REQUEST)).read_line(&mut line).await?;
    let Request::Status = serde_json::from_str(&line)?;
    Ok(stream.write_all(&serde_json::to_vec(&gates.snapshot())?).await?)
}

pub fn is_served(path: &Path) -> bool {
    UnixStream::connect(path).is_ok()
}

/// Asks a running daemon for its snapshot.
pub fn status(path: &Path) -> Result<Snapshot> {
    let shown = path.display();
    let mut stream = UnixStream::connect(path).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("you may not use {shown}; run this as root, for example with sudo"),
        _ => anyhow!("no daemon listens on {shown}; start one with `dbweir run`, or name its --control-socket"),
    })?;
    stream.set_read_timeout(Some(PATIENCE))?;
    writeln!(stream, "{}", serde_json::to_string(&Request::Status)?)?;
    match serde_json::from_reader(std::io::BufReader::new(stream)) {
        Ok(snapshot) => Ok(snapshot),
        Err(error) if error.is_data() => {
            bail!("the daemon on {shown} is of another version; restart it")
        }
        Err(_) => bail!("the daemon on {shown} does not answer; check its log, and restart it"),
    }
}
