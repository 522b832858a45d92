//! The daemon's view of the maps that it shares with the programs.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    ops::Deref,
    os::fd::{AsFd, BorrowedFd},
    ptr::NonNull,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData, RingBuf};
use gate_common::{
    abi::{Cancel, Handshake, Parked, StreamEnd},
    origin::Origin,
    record::RecordId,
    segment::{Tuple, mapped},
    statements::StatementTable,
    table::Table,
};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use super::wake::wait_to_read;

/// The table, mapped into the daemon, so that reading or changing it takes no system call.
#[derive(Clone)]
pub struct SharedTable(Arc<Mapping<Table>>);

pub type SharedStatements = Mapping<StatementTable>;

/// A map's one element. Only tables are mapped, which are made of atomics and can have any bits.
pub struct Mapping<T>(NonNull<T>);

// SAFETY: the mapping belongs to no thread, and gives only shared references.
unsafe impl<T: Sync> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Mapping<T> {}

impl<T> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.0.cast(), size_of::<T>()) };
    }
}

impl<T> Deref for Mapping<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, as large as a table and alive; any bits are valid.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Mapping<T> {
    pub(super) fn of(map: &MapData) -> Result<Self> {
        let size = NonZeroUsize::new(size_of::<T>()).expect("a table has fields");
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no memory in use is affected.
        let address =
            unsafe { mmap(None, size, access, MapFlags::MAP_SHARED, map.fd().as_fd(), 0) };
        Ok(Self(address.context("cannot map the table")?.cast()))
    }
}

impl Deref for SharedTable {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.0
    }
}

impl SharedTable {
    pub(super) fn map(map: &MapData) -> Result<Self> {
        let table = Self(Arc::new(Mapping::of(map)?));
        table.set_cpus(aya::util::nr_cpus().map_err(|(_, error)| error)?);
        Ok(table)
    }

    /// A table that no program knows of, for a host with one CPU.
    #[cfg(test)]
    pub fn detached() -> Self {
        let size = NonZeroUsize::new(size_of::<Table>()).expect("a table has fields");
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, and all zeroes is an empty table.
        let address =
            unsafe { nix::sys::mman::mmap_anonymous(None, size, access, MapFlags::MAP_PRIVATE) };
        let table = Self(Arc::new(Mapping(address.expect("there is memory").cast())));
        table.set_cpus(1);
        table
    }
}

/// A running total as it was last read.
#[derive(Clone, Copy, Default)]
pub struct Mark(pub u64);

impl Mark {
    /// Moves to the present total, and gives how far that was.
    pub fn advance(&mut self, total: u64) -> u64 {
        total - std::mem::replace(&mut self.0, total)
    }
}

/// The ring of parked packets and wake-ups.
pub struct Events(pub(super) RingBuf<MapData>);

pub enum Event<'e> {
    Parked(Parked, &'e [u8]),
    Replica(Origin),
    StreamEnd(StreamEnd),
    Cancel(Cancel),
}

impl Events {
    /// Reads up to `most` events. Gives their number.
    pub fn drain(&mut self, most: usize, mut handle: impl FnMut(Event)) -> usize {
        for count in 0..most {
            let Some(event) = self.0.next() else { return count };
            if let Some((head, packet)) = event.split_at_checked(size_of::<Parked>()) {
                // SAFETY: `head` is as long as a `Parked`, which is made of integers only.
                let head = unsafe { head.as_ptr().cast::<Parked>().read_unaligned() };
                handle(Event::Parked(head, &packet[..head.size as usize]));
            } else if event.len() == size_of::<Origin>() {
                // SAFETY: likewise.
                handle(Event::Replica(unsafe { event.as_ptr().cast::<Origin>().read_unaligned() }));
            } else if event.len() == size_of::<StreamEnd>() {
                // SAFETY: likewise.
                handle(Event::StreamEnd(unsafe {
                    event.as_ptr().cast::<StreamEnd>().read_unaligned()
                }));
            } else if event.len() == size_of::<Cancel>() {
                // SAFETY: likewise.
                handle(Event::Cancel(unsafe { event.as_ptr().cast::<Cancel>().read_unaligned() }));
            }
        }
        most
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A ring in which the hooks name tasks.
pub struct PidRing(pub(super) RingBuf<MapData>);

impl PidRing {
    /// Their PIDs, each once.
    pub fn drain(&mut self) -> BTreeSet<u32> {
        let next = || self.0.next()?.first_chunk().copied().map(u32::from_ne_bytes);
        std::iter::from_fn(next).collect()
    }

    /// True if there is one to drain, or one comes in time.
    pub fn wait(&self, timeout: Duration) -> bool {
        wait_to_read([self.as_fd()], timeout) == [true]
    }
}

impl AsFd for PidRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Key(Tuple);

// SAFETY: a tuple is made of integers only, with no padding.
unsafe impl aya::Pod for Key {}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Value(Handshake);

// SAFETY: a handshake is made of integers only, and its padding is a field.
unsafe impl aya::Pod for Value {}

impl Key {
    pub(super) fn new(client: SocketAddr, server: SocketAddr) -> Self {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => mapped(ip.octets()),
            IpAddr::V6(ip) => ip.octets(),
        };
        Self(Tuple {
            client: octets(client),
            server: octets(server),
            client_port: client.port().into(),
        })
    }
}

/// The records of connections that have no socket yet, by tuple.
pub struct HandshakeMap(HashMap<MapData, Key, Value>);

impl HandshakeMap {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self(map.try_into()?))
    }

    pub fn get(&self, client: SocketAddr, server: SocketAddr) -> Option<Handshake> {
        self.0.get(&Key::new(client, server), 0).ok().map(|value| value.0)
    }

    /// Lets one connection of the daemon's own through the gate.
    pub fn bypass(&mut self, client: SocketAddr, server: SocketAddr) -> Result<()> {
        Ok(self.0.insert(
            Key::new(client, server),
            Value(Handshake { id: RecordId::BYPASS, origin: Origin::default() }),
            0,
        )?)
    }
}
