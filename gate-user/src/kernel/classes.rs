//! The maps from which the programs learn a client's class.

use anyhow::Result;
use aya::maps::{HashMap, LpmTrie, Map, MapData, lpm_trie::Key};
use gate_common::origin::Match;
use ipnet::Ipv6Net;

pub struct ClassMaps {
    networks: LpmTrie<MapData, [u8; 16], u32>,
    cgroups: HashMap<MapData, u64, u32>,
}

impl ClassMaps {
    pub(super) fn new(networks: Map, cgroups: Map) -> Result<Self> {
        Ok(Self { networks: networks.try_into()?, cgroups: cgroups.try_into()? })
    }

    /// Adds before it removes, so that a client is never without a class in between.
    pub fn set_networks(&mut self, networks: Vec<(Ipv6Net, Match)>) -> Result<()> {
        let wanted = first_matches(networks);
        for (network, found) in &wanted {
            self.networks.insert(
                &Key::new(network.prefix_len().into(), network.addr().octets()),
                found.0,
                0,
            )?;
        }
        for key in self.networks.keys().collect::<Result<Vec<_>, _>>()? {
            let network = Ipv6Net::new(key.data().into(), key.prefix_len() as u8)?;
            if wanted.binary_search_by_key(&network, |&(network, _)| network).is_err() {
                self.networks.remove(&key)?;
            }
        }
        Ok(())
    }

    pub fn set_cgroup(&mut self, id: u64, found: Match) -> Result<()> {
        Ok(self.cgroups.insert(id, found.0, 0)?)
    }

    pub fn remove_cgroup(&mut self, id: u64) {
        let _ = self.cgroups.remove(&id);
    }
}

/// The kernel finds the longest prefix, and the config says that the first class wins. So each
/// network takes the first class of any network around it. The result is sorted.
fn first_matches(mut networks: Vec<(Ipv6Net, Match)>) -> Vec<(Ipv6Net, Match)> {
    networks.sort_unstable();
    networks.dedup_by_key(|&mut (network, _)| network);
    let mut around: Vec<(Ipv6Net, Match)> = Vec::new();
    for (network, found) in &mut networks {
        around.retain(|(outer, _)| outer.contains(&*network));
        *found = around.last().map_or(*found, |&(_, outer)| outer.min(*found));
        around.push((*network, *found));
    }
    networks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_class_wins_over_the_longest_prefix() {
        let networks = ["fd00:1:2::/48", "fd00::/16", "fd00:1::/32", "fd00::/16", "fe00::/16"];
        let networks = networks
            .iter()
            .zip(0..)
            .map(|(network, at)| (network.parse().unwrap(), Match(at)))
            .collect();
        let found: Vec<_> = first_matches(networks)
            .iter()
            .map(|(network, at)| format!("{network} {}", at.0))
            .collect();
        assert_eq!(found, ["fd00::/16 1", "fd00:1::/32 1", "fd00:1:2::/48 0", "fe00::/16 4"]);
    }
}
