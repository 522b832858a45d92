//! Connections that come and go, and those that are open.

use std::net::IpAddr;

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use gate_common::headroom::{RING_SIZE, Turnover};
use netlink_packet_sock_diag::inet::StateFlags;

use super::sock_diag;

/// What the ring holds. The kernel puts 8 bytes before each event, and leaves one place free.
const MAX_EVENTS: usize = RING_SIZE as usize / (8 + size_of::<Turnover>()) - 1;

pub struct TurnoverRing(RingBuf<MapData>);

impl TurnoverRing {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self(map.try_into()?))
    }

    /// False if the ring was full, so that events may have been lost.
    pub fn drain(&mut self, mut handle: impl FnMut(Turnover)) -> bool {
        for _ in 0..MAX_EVENTS {
            let Some(event) = self.0.next() else { return true };
            if event.len() == size_of::<Turnover>() {
                // SAFETY: it is as long as a `Turnover`, which is made of integers only.
                handle(unsafe { event.as_ptr().cast::<Turnover>().read_unaligned() });
            }
        }
        false
    }
}

/// The cookie and the client of each connection to a port that the server has yet to close.
pub fn open_connections(port: u16) -> Result<Vec<(u64, IpAddr)>> {
    let sockets = sock_diag::sockets(port, StateFlags::ESTABLISHED | StateFlags::CLOSE_WAIT)?;
    let connections = sockets.iter().map(|socket| {
        let id = &socket.header.socket_id;
        (u64::from_le_bytes(id.cookie), id.destination_address.to_canonical())
    });
    Ok(connections.collect())
}
