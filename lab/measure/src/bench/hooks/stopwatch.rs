//! Times the system calls that run the gate's programs, and prints nanoseconds.
//!
//! On loopback a segment is delivered within the call that sends it. Each call takes turns with the
//! same call on a socket outside the gate's cgroup, and the difference of their medians is printed.

use std::{
    ffi::{c_int, c_void},
    fs,
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Subcommand;
use libloading::Library;
use nix::time::{ClockId, clock_gettime};
use socket2::{Domain, SockRef, Socket, Type};

use crate::bench::row::median;

pub const GATED_PORT: u16 = 6000;

const QUERY: &[u8] = b"Q\0\0\0\x0dSELECT 1\0";
const REPLY: &[u8] = b"C\0\0\0\x0dSELECT 1\0Z\0\0\0\x05I";

#[derive(Subcommand)]
pub enum Stopwatch {
    /// Listens in the cgroup `sockets`, and measures once for each line of input
    Sockets { tasks: PathBuf, sockets: PathBuf, class: PathBuf, bare: PathBuf, libssl: PathBuf },
    /// Two threads on one CPU wake each other
    Switches,
}

impl Stopwatch {
    pub fn run(self) -> Result<()> {
        let Self::Sockets { tasks, sockets, class, bare, libssl } = self else {
            println!("{}", switch()?);
            return Ok(());
        };
        let listen = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let plain = listen(0)?;
        let (gated, other) = visit(&sockets, &tasks, || Ok((listen(GATED_PORT)?, listen(0)?)))?;
        let empty = visit(&bare, &tasks, || listen(0))?;
        let ssl_write = ssl_write(&libssl)?;
        for _ in io::stdin().lines() {
            let tagged = visit(&class, &tasks, socket)?;
            let mut pairs = [
                Pair::open(socket()?, &plain)?,
                Pair::open(socket()?, &empty)?,
                Pair::open(socket()?, &gated)?,
                Pair::open(socket()?, &other)?,
                Pair::open(tagged, &plain)?,
            ];
            // Until then the connection is a newcomer, which keeps one slot throughout.
            thread::sleep(Duration::from_millis(500));
            let [_, call, cheap, other, tagged] =
                excess(2000, |index| pairs[index].exchange(Duration::ZERO))?;
            let [_, counted] = excess(300, |index| pairs[1 + index].exchange(COUNTED))?;
            let own = |times: [f64; 2]| [times[0] - call[0], times[1] - call[1]];
            let (cheap, other, tag) = (own(cheap), own(other), tagged[0] - call[1]);
            let [_, life] = excess(500, |index| life([&plain, &gated][index]))?;
            let encrypted = median(&Vec::from_iter((0..2000).map(|_| time(&ssl_write).0)));
            let figures =
                [&call[..], &cheap, &counted, &other, &[tag], &life, &[encrypted]].concat();
            println!("{}", Vec::from_iter(figures.iter().map(f64::to_string)).join(" "));
        }
        Ok(())
    }
}

/// The cost of a request that takes a slot.
const COUNTED: Duration = Duration::from_micros(250);

/// A socket stays in the cgroup that it was made in.
fn visit<T>(cgroup: &Path, home: &Path, make: impl FnOnce() -> io::Result<T>) -> Result<T> {
    fs::write(cgroup.join("cgroup.procs"), "0")?;
    let made = make()?;
    fs::write(home.join("cgroup.procs"), "0")?;
    Ok(made)
}

fn socket() -> io::Result<Socket> {
    Socket::new(Domain::IPV4, Type::STREAM, None)
}

struct Pair {
    client: TcpStream,
    server: TcpStream,
}

impl Pair {
    fn open(client: Socket, listener: &TcpListener) -> Result<Self> {
        client.connect(&listener.local_addr()?.into())?;
        let mut pair = Self { client: client.into(), server: listener.accept()?.0 };
        for _login_and_first_request in 0..2 {
            pair.exchange(Duration::ZERO)?;
        }
        Ok(pair)
    }

    /// The times to send a request and its reply.
    fn exchange(&mut self, cost: Duration) -> Result<[f64; 2]> {
        let cpu = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
        let mut buffer = [0; 64];
        let (request, sent) = time(|| self.client.write_all(QUERY));
        sent.and_then(|()| self.server.read_exact(&mut buffer[..QUERY.len()]))?;
        let start = cpu()?;
        while cpu()? - start < cost {}
        let (reply, sent) = time(|| self.server.write_all(REPLY));
        sent.and_then(|()| self.client.read_exact(&mut buffer[..REPLY.len()]))?;
        Ok([request, reply])
    }
}

/// The times to connect, to accept and to close.
fn life(listener: &TcpListener) -> Result<[f64; 3]> {
    let (client, address) = (socket()?, listener.local_addr()?.into());
    let (connect, connected) = time(|| client.connect(&address));
    let (accept, accepted) = time(|| connected.and_then(|()| listener.accept()));
    let (server, _) = accepted?;
    SockRef::from(&server).set_linger(Some(Duration::ZERO))?;
    Ok([connect, accept, time(|| drop(server)).0])
}

/// Calls `SSL_write` on a session with no peer, which fails as soon as the probe has fired.
fn ssl_write(libssl: &Path) -> Result<impl Fn() -> c_int + use<>> {
    type Pointer = *mut c_void;
    // SAFETY: these are OpenSSL's signatures, and the library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(Library::new(libssl)?));
        let method = library.get::<extern "C" fn() -> Pointer>(b"TLS_method")?();
        let context = library.get::<extern "C" fn(Pointer) -> Pointer>(b"SSL_CTX_new")?(method);
        let session = library.get::<extern "C" fn(Pointer) -> Pointer>(b"SSL_new")?(context);
        let write =
            *library.get::<extern "C" fn(Pointer, *const u8, c_int) -> c_int>(b"SSL_write")?;
        Ok(move || write(session, REPLY.as_ptr(), REPLY.len() as c_int))
    }
}

/// The least of many short runs, as nothing can take turns with it: the tracepoints see every task.
fn switch() -> Result<f64> {
    const TRIPS: u32 = 100;
    let ((mut hear_ping, mut ping), (mut hear_pong, mut pong)) = (io::pipe()?, io::pipe()?);
    thread::spawn(move || {
        while hear_ping.read_exact(&mut [0]).and_then(|()| pong.write_all(&[0])).is_ok() {}
    });
    let mut trip = |_| ping.write_all(&[0]).and_then(|()| hear_pong.read_exact(&mut [0]));
    let mut least = f64::MAX;
    for _ in 0..300 {
        let (nanos, result) = time(|| (0..TRIPS).try_for_each(&mut trip));
        least = result.map(|()| least.min(nanos))?;
    }
    Ok(least / f64::from(2 * TRIPS))
}

/// Each contender's median times, less those of the first.
fn excess<const CONTENDERS: usize, const TIMES: usize>(
    turns: usize,
    mut measure: impl FnMut(usize) -> Result<[f64; TIMES]>,
) -> Result<[[f64; TIMES]; CONTENDERS]> {
    let mut samples = [const { Vec::new() }; CONTENDERS];
    for index in (0..CONTENDERS).cycle().take(turns * CONTENDERS) {
        samples[index].push(measure(index)?);
    }
    let medians = samples.map(|samples| {
        std::array::from_fn::<_, TIMES, _>(|at| {
            median(&Vec::from_iter(samples.iter().map(|it| it[at])))
        })
    });
    Ok(medians.map(|times| std::array::from_fn(|at| times[at] - medians[0][at])))
}

fn time<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_nanos() as f64, result)
}
