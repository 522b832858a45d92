//! A hash table of fixed size in shared memory, which needs no lock and no helper call.

use crate::{stats::opaque, word::Word};

/// An entry lies at most this far from where its id points. All are tried, so none is a tombstone.
const WAYS: usize = 8;

#[repr(C)]
pub struct Entry<T> {
    /// Zero if it is free.
    pub id: Word,
    pub value: T,
}

#[repr(transparent)]
pub struct Index<T, const N: usize>([Entry<T>; N]);

impl<T, const N: usize> Index<T, N> {
    pub fn at(&self, place: usize) -> &Entry<T> {
        &self.0[opaque(place) % N]
    }

    fn search(&self, id: u64, found: impl Fn(&Word) -> bool) -> Option<usize> {
        // PIDs come in runs, which must not crowd each other.
        let start = (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        (0..WAYS).map(|way| (start + way) % N).find(|&place| found(&self.at(place).id))
    }

    pub fn place_of(&self, id: u64) -> Option<usize> {
        self.search(id, |it| it.get() == id).inspect(|&place| self.at(place).id.acquire())
    }

    pub fn get(&self, id: u64) -> Option<&T> {
        self.place_of(id).map(|place| &self.at(place).value)
    }

    /// Finds an entry or takes a free one. None if there is no room.
    pub fn claim(&self, id: u64) -> Option<usize> {
        self.place_of(id)
            .or_else(|| self.search(id, |it| it.compare_exchange(0, id) || it.get() == id))
    }

    pub fn taken(&self) -> impl Iterator<Item = &Entry<T>> {
        self.0.iter().filter(|entry| entry.id.get() != 0)
    }
}
