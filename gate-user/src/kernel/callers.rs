//! The kernel side's counts of new connections, by address.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};

pub struct Callers(HashMap<MapData, [u8; 16], [u64; 2]>);

pub struct Caller {
    pub address: IpAddr,
    pub offered: u64,
    pub shed: u64,
}

impl Callers {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self(map.try_into()?))
    }

    /// The counts since the last call, less the odd one that comes while they are being taken.
    pub fn take(&mut self) -> Vec<Caller> {
        let addresses = Vec::from_iter(self.0.keys().map_while(Result::ok));
        let take = |address| {
            let [offered, shed] = self.0.get(&address, 0).ok()?;
            self.0.remove(&address).ok()?;
            Some(Caller { address: Ipv6Addr::from(address).into(), offered, shed })
        };
        addresses.into_iter().filter_map(take).collect()
    }
}
