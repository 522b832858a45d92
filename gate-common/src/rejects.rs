//! The clients whose SYNs the kernel side turns away by itself, and how many of them.

use crate::{origin::ClientId, stats::opaque, word::Word};

const PLACES: usize = 4096;
/// The low bits of a place's word hold the chance, and the rest tell whose it is.
const CHANCE: u64 = u16::MAX as u64;

/// All zeroes rejects nobody.
#[repr(C, align(64))]
pub struct Rejects {
    is_in_use: Word,
    places: [Word; PLACES],
}

impl Rejects {
    /// Of the clients that have one place, only one can be listed.
    pub fn place_of(client: ClientId) -> usize {
        opaque((client.0 >> 16) as usize) % PLACES
    }

    /// Lists these and no others, each with the chance that a SYN of its is rejected.
    pub fn set(&self, clients: &[(ClientId, f64)]) {
        if self.is_in_use() {
            self.places.iter().for_each(|place| place.set(0));
        }
        for &(client, chance) in clients {
            let word = client.0 & !CHANCE | (chance * CHANCE as f64) as u64;
            self.places[Self::place_of(client)].set(word);
        }
        self.is_in_use.set((!clients.is_empty()).into());
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use.get() != 0
    }

    pub fn hits(&self, client: ClientId, dice: u16) -> bool {
        let word = self.places[Self::place_of(client)].get();
        (word ^ client.0) & !CHANCE == 0 && u64::from(dice) < word & CHANCE
    }
}
