//! How clients make their sockets. Like their network namespace, it belongs to their thread.

use std::{cell::RefCell, io, net::SocketAddr, os::fd::AsRawFd, time::Duration};

use anyhow::Result;
use nix::{errno::Errno, libc};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};

use super::{Clients, Task};

thread_local! {
    static DIALLING: RefCell<Dialling> = const { RefCell::new(Dialling::Plain) };
}

pub enum Dialling {
    Plain,
    Multipath,
    FastOpen,
    /// Each IPv6 packet has a header of destination options.
    ExtensionHeader,
    /// Each IPv4 connection comes from one of these ports, and none is used twice.
    FromPorts(Vec<u16>),
    /// The connection ends once its data has gone unacknowledged for this long.
    UserTimeout(Duration),
}

impl Clients {
    /// Applies to every connection from now on.
    pub fn dial(&self, dialling: Dialling) -> Result<()> {
        Task::spawn(self.handle(), async { DIALLING.set(dialling) }).join()
    }
}

pub(crate) async fn connect(server: SocketAddr) -> io::Result<TcpStream> {
    let socket = DIALLING.with_borrow_mut(|dialling| dialling.socket(server))?;
    TcpSocket::from_std_stream(socket.into()).connect(server).await
}

impl Dialling {
    fn socket(&mut self, server: SocketAddr) -> io::Result<Socket> {
        let protocol = matches!(self, Self::Multipath).then_some(Protocol::MPTCP);
        let socket =
            Socket::new(Domain::for_address(server), Type::STREAM.nonblocking(), protocol)?;
        match self {
            Self::Plain | Self::Multipath => {}
            Self::FastOpen => {
                set(&socket, libc::IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT, &1_i32.to_ne_bytes())?
            }
            Self::ExtensionHeader => {
                const ONLY_PADDING: [u8; 8] = [0, 0, 1, 4, 0, 0, 0, 0];
                set(&socket, libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS, &ONLY_PADDING)?
            }
            Self::FromPorts(ports) => {
                let port = ports.pop().ok_or(io::ErrorKind::AddrNotAvailable)?;
                socket.set_reuse_address(true)?;
                socket.bind(&SocketAddr::from(([0; 4], port)).into())?;
            }
            Self::UserTimeout(span) => socket.set_tcp_user_timeout(Some(*span))?,
        }
        Ok(socket)
    }
}

fn set(socket: &Socket, level: i32, option: i32, value: &[u8]) -> io::Result<()> {
    let (at, size) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: the socket is open, and the kernel only reads the `size` bytes of `value`.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, at, size) })?;
    Ok(())
}
