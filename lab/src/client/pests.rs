//! Peers that do anything but speak the protocol, and never close.

use std::{
    future, io,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use fastrand::Rng;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, UnixStream},
    time::sleep,
};

use super::{Clients, Task};
use crate::wait;

#[derive(Clone)]
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

#[derive(Clone, Copy)]
pub enum Manner {
    Silent,
    Random,
    /// The start of a request, and then random bytes.
    Derailed,
    /// The start of a request, and then a megabyte with no end of line.
    Huge,
    Half,
    /// All of a request but its last byte, ten bytes a second.
    Slow,
}

impl Manner {
    pub const ALL: [Self; 6] =
        [Self::Silent, Self::Random, Self::Derailed, Self::Huge, Self::Half, Self::Slow];

    async fn speak(
        self,
        stream: &mut (impl AsyncWrite + Unpin),
        request: &[u8],
        mut rng: Rng,
    ) -> io::Result<()> {
        let start = &request[..rng.usize(1..request.len())];
        let mut noise = vec![0; rng.usize(1..2000)];
        rng.fill(&mut noise);
        match self {
            Self::Silent => {}
            Self::Random => stream.write_all(&noise).await?,
            Self::Derailed => stream.write_all(&[start, &noise].concat()).await?,
            Self::Huge => {
                stream.write_all(start).await?;
                for _ in 0..256 {
                    stream.write_all(&[b'a'; 4096]).await?;
                }
            }
            Self::Half => stream.write_all(start).await?,
            Self::Slow => {
                for &byte in &request[..request.len() - 1] {
                    stream.write_u8(byte).await?;
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Tally {
    /// Connected, or turned away while connecting.
    arrived: usize,
    heard: Vec<Vec<u8>>,
}

/// Dropping them closes their connections.
pub struct Pests {
    tally: Arc<Mutex<Tally>>,
    _tasks: Vec<Task<()>>,
}

impl Pests {
    /// All come at once, and take `manners` in turn to spoil `request`. Returns when all are there.
    pub fn start(
        clients: &Clients,
        endpoint: &Endpoint,
        request: &'static [u8],
        manners: &[Manner],
        count: usize,
    ) -> Result<Self> {
        let tally = Arc::<Mutex<Tally>>::default();
        let tasks = manners.iter().cycle().take(count).zip(0..).map(|(&manner, seed)| {
            let (endpoint, tally) = (endpoint.clone(), tally.clone());
            Task::spawn(clients.handle(), async move {
                let (mut stream, mut heard) = (endpoint.open().await, Vec::new());
                tally.lock().unwrap().arrived += 1;
                if let Ok(stream) = &mut stream {
                    // The other side may hang up at any point.
                    let _ = manner.speak(stream, request, Rng::with_seed(seed)).await;
                    let _ = stream.read_to_end(&mut heard).await;
                }
                tally.lock().unwrap().heard.push(heard);
                future::pending().await
            })
        });
        let _tasks = tasks.collect();
        wait::until("every peer has arrived", || Ok(tally.lock().unwrap().arrived == count))?;
        Ok(Self { tally, _tasks })
    }

    /// What each had heard by the time that it was hung up on, if it has been.
    pub fn dismissed(&self) -> Vec<String> {
        let heard = &self.tally.lock().unwrap().heard;
        heard.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()
    }
}

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

impl Endpoint {
    async fn open(&self) -> io::Result<Box<dyn Duplex>> {
        match self {
            Self::Tcp(address) => Ok(Box::new(TcpStream::connect(address).await?)),
            Self::Unix(path) => loop {
                match UnixStream::connect(path).await {
                    // Its backlog is full.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        sleep(Duration::from_millis(10)).await;
                    }
                    stream => return Ok(Box::new(stream?)),
                }
            },
        }
    }
}
