//! Linux 6.10 to 7.0.10 give a predictable sequence number to the next connection, if a SYN that
//! ended a TIME_WAIT is dropped (CVE-2026-64024). There the programs are told which tuples to spare.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};

use super::{clock::Now, sock_diag, table::Key};

/// The kernel's own default for a large host.
pub(super) const MAX_TUPLES: u32 = 1 << 17;

/// The tuples that the server, or the refuser, closed before the client did.
#[derive(Clone)]
pub struct TimeWait(Arc<Mutex<HashMap<MapData, Key, u64>>>);

impl TimeWait {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(map.try_into()?))))
    }

    pub fn closing(&self, client: SocketAddr, server: SocketAddr) -> Result<()> {
        Ok(self.0.lock().unwrap().insert(Key::new(client, server), Now::read().stamp.0, 0)?)
    }

    /// Adds those that were closed while the programs were not attached.
    pub fn catch_up(&self, port: u16) -> Result<()> {
        sock_diag::closing(port)?
            .into_iter()
            .try_for_each(|[client, server]| self.closing(client, server))
    }
}
