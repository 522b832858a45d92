//! The daemon's own listener: it accepts shed connections, and tells them why.

mod budget;
mod handle;
mod headroom;
mod postgres;
mod redis;
mod replicas;
mod tls;

use std::{
    cell::RefCell,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use gate_common::{
    origin::ClientId,
    record::State,
    wire::{Protocol, Refusal, tls::HANDSHAKE},
};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    task::{LocalSet, spawn_local},
    time::{sleep, sleep_until, timeout},
};

use self::{handle::Common, replicas::Attempt, tls::Tls};
pub use self::{handle::RefuserHandle, replicas::Replicas, tls::Certificate};
use crate::{
    daemon::runtime::{self, ACCEPT_RETRY},
    kernel::{
        clock::Now,
        privileges::{self, Urgency},
        table::{HandshakeMap, SharedTable},
        time_wait::TimeWait,
    },
};

/// Refused clients may stay silent, so both their number and their time are bounded.
const MAX_CLIENTS: usize = 2048;
/// With no more room than this, no refusal is held back.
const MIN_SPARE_CLIENTS: usize = 256;
const TO_SPEAK: Duration = Duration::from_secs(2);
const TO_CLOSE_FIRST: Duration = Duration::from_millis(50);
const TO_CLOSE: Duration = Duration::from_secs(1);
/// How long refusals under way may take when the daemon stops.
const TO_FINISH: Duration = Duration::from_millis(500);

pub struct Refuser {
    listeners: Vec<std::net::TcpListener>,
    context: RefuserContext,
}

struct RefuserContext {
    port: u16,
    common: Arc<Common>,
    table: SharedTable,
    time_wait: Option<TimeWait>,
    handshakes: RefCell<HandshakeMap>,
    permits: Semaphore,
    tls: Tls,
    role: postgres::Role,
}

/// How a dialogue with a shed client ended.
#[derive(Debug, PartialEq, Eq)]
enum Outcome {
    /// It has been told of the overload.
    Told,
    /// The same, and it is a replica of a kind that retries after this long.
    ToldReplica(Duration),
    /// It cannot be told, and gets a reset.
    Untold,
    /// It wants this passed to the database.
    Forward(Vec<u8>),
}

impl Refuser {
    pub fn bind(
        handle: RefuserHandle,
        port: u16,
        table: SharedTable,
        time_wait: Option<TimeWait>,
        handshakes: HandshakeMap,
        cpus: f64,
    ) -> Result<Self> {
        let mut listeners =
            vec![listen(Ipv4Addr::LOCALHOST.into()).context("cannot open the refuser's listener")?];
        // A host may have no IPv6 at all.
        listeners.extend(listen(Ipv6Addr::LOCALHOST.into()));
        Ok(Self {
            listeners,
            context: RefuserContext {
                port,
                common: handle.0,
                table,
                time_wait,
                handshakes: handshakes.into(),
                permits: Semaphore::new(MAX_CLIENTS),
                tls: Tls::new(cpus),
                role: postgres::Role::default(),
            },
        })
    }

    pub fn listeners(&self) -> &[std::net::TcpListener] {
        &self.listeners
    }

    pub fn run(self) {
        privileges::schedule(Urgency::Ahead);
        let context = Rc::new(self.context);
        let runtime = runtime::on_this_thread().expect("a runtime can be made");
        LocalSet::new().block_on(&runtime, async {
            for listener in self.listeners {
                let listener = TcpListener::from_std(listener).expect("it does not block");
                spawn_local(context.clone().serve(listener));
            }
            context.common.stop.notified().await;
            // The grant thread may have shed one more.
            sleep(TO_CLOSE_FIRST).await;
            let _ = timeout(TO_FINISH, context.permits.acquire_many(MAX_CLIENTS as u32)).await;
        });
    }
}

/// Steered connections keep the address that they were sent to, wherever this is bound.
fn listen(ip: IpAddr) -> io::Result<std::net::TcpListener> {
    let address = SocketAddr::new(ip, 0);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // They are on the database's port, and their leftovers must not keep it from restarting.
    socket.set_reuse_address(true)?;
    socket.set_freebind_v4(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

impl RefuserContext {
    async fn serve(self: Rc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, client)) => drop(spawn_local(self.clone().refuse(stream, client))),
                Err(_) => sleep(ACCEPT_RETRY).await,
            }
        }
    }

    async fn refuse(self: Rc<Self>, mut stream: TcpStream, client: SocketAddr) -> io::Result<()> {
        let server = stream.local_addr()?;
        if server.port() != self.port {
            return Ok(());
        }
        self.table.stats(0).handshakes_completed.add(1);
        let handshake = self.handshakes.borrow().get(client, server);
        let origin = handshake.map(|handshake| handshake.origin).unwrap_or_default();
        let (mut arrived, mut for_headroom) = (Instant::now(), false);
        // Or the next connection from the client's port would be steered here too.
        if let Some(entry) = handshake.and_then(|handshake| self.table.find(handshake.id))
            && entry.state() == State::Steered
        {
            let now = Now::read();
            arrived =
                now.instant - now.since(entry.record.since()) - entry.record.waited().duration();
            for_headroom = entry.record.for_headroom.get() != 0;
            entry.shift(State::Free);
        }

        let permit = self.permits.try_acquire();
        let outcome = match permit {
            Ok(_) => self.tell(&mut stream, client, origin.client, for_headroom).await,
            Err(_) => {
                self.postgres_client(client, origin.client, for_headroom).goes_unheard();
                Outcome::Untold
            }
        };
        if let Outcome::Forward(cancel) = outcome {
            return timeout(TO_SPEAK, self.forward(&cancel, server)).await?;
        }
        self.common.shed[origin.class.index()].fetch_add(1, Relaxed);
        self.common.shed_for_headroom.fetch_add(for_headroom.into(), Relaxed);
        if let Outcome::ToldReplica(interval) = outcome {
            let attempt = Attempt { arrived, told: Instant::now() };
            self.common.replicas.refused(origin.client, attempt, interval);
        }
        if outcome != Outcome::Untold {
            return self.close(stream, client, server).await;
        }
        self.common.resets.fetch_add(1, Relaxed);
        reset(&stream)
    }

    async fn tell(
        &self,
        stream: &mut TcpStream,
        client: SocketAddr,
        id: ClientId,
        for_headroom: bool,
    ) -> Outcome {
        let protocol = self.table.protocol();
        let message = match protocol.facts().refusal {
            Refusal::Negotiated => {
                return self.postgres_client(client, id, for_headroom).refuse(stream).await;
            }
            Refusal::Reset => return Outcome::Untold,
            Refusal::AtOnce(message) => {
                if let Some(until) = self.common.replicas.hold_until(id, Instant::now())
                    && self.permits.available_permits() > MIN_SPARE_CLIENTS
                {
                    sleep_until(until.into()).await;
                }
                if for_headroom && protocol == Protocol::Mysql { &headroom::MYSQL } else { message }
            }
            Refusal::InReply(message) if protocol == Protocol::Redis => {
                return redis::refuse(stream, message).await;
            }
            Refusal::InReply(message) => match timeout(TO_SPEAK, stream.read_u8()).await {
                Ok(Ok(HANDSHAKE) | Err(_)) => return Outcome::Untold,
                _ => message,
            },
        };
        stream.write_all(message).await.map_or(Outcome::Untold, |()| Outcome::Told)
    }

    fn postgres_client(
        &self,
        address: SocketAddr,
        id: ClientId,
        for_headroom: bool,
    ) -> postgres::Client<'_> {
        postgres::Client { address: address.ip().to_canonical(), id, for_headroom, context: self }
    }

    /// A CancelRequest is a new connection, and refusing it would keep the load up.
    async fn forward(&self, cancel: &[u8], server: SocketAddr) -> io::Result<()> {
        let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        let mut from = server;
        from.set_port(0);
        socket.bind(from)?;
        self.handshakes
            .borrow_mut()
            .bypass(socket.local_addr()?, server)
            .map_err(io::Error::other)?;
        let mut stream = socket.connect(server).await?;
        stream.write_all(cancel).await?;
        self.common.cancels_forwarded.fetch_add(1, Relaxed);
        // The client takes the close to mean that the server has acted on it.
        stream.read(&mut [0]).await.map(drop)
    }

    /// Waits for the client's close, since a reset before it could eat the message. A reset after it
    /// leaves neither end in TIME_WAIT, where a storm would soon have put all of the client's ports.
    async fn close(
        &self,
        mut stream: TcpStream,
        client: SocketAddr,
        server: SocketAddr,
    ) -> io::Result<()> {
        if timeout(TO_CLOSE_FIRST, drain(&mut stream)).await.is_ok() {
            return reset(&stream);
        }
        if let Some(time_wait) = &self.time_wait {
            time_wait.closing(client, server).map_err(io::Error::other)?;
        }
        stream.shutdown().await?;
        timeout(TO_CLOSE, drain(&mut stream)).await?
    }
}

async fn drain(stream: &mut TcpStream) -> io::Result<()> {
    let (mut stream, mut ignored) = (stream.take(64 << 10), [0; 256]);
    while stream.read(&mut ignored).await? > 0 {}
    Ok(())
}

/// Makes the close a reset.
fn reset(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_linger(Some(Duration::ZERO))
}
