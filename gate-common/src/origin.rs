//! Who a connection's client is: its class and its valve.

use crate::segment::halves;

/// The most classes of one gate, with the default.
pub const CLASSES: usize = 32;

/// Zero is the default class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct ClassId(pub u8);

impl ClassId {
    pub fn index(self) -> usize {
        crate::stats::opaque(usize::from(self.0)) % CLASSES
    }
}

/// A class that matches a client. The least is the first in the config, and wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Match(pub u32);

impl Match {
    /// It comes after every other, and stands for the default class.
    pub const NONE: Self = Self(u32::MAX << 8);

    pub fn new(position: usize, class: ClassId) -> Self {
        Self((position as u32) << 8 | u32::from(class.0))
    }

    pub fn class(self) -> ClassId {
        ClassId(self.0 as u8)
    }
}

/// What the kernel side does for a class. The rest of its policy is the daemon's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Usual,
    /// Counted, and never parked.
    Bypass,
    /// Its new connections are never refused.
    Patient,
}

/// One client: a cgroup on this host, or else a hash of an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct ClientId(pub u64);

impl ClientId {
    const ADDRESS: u64 = 1 << 63;

    pub fn of_cgroup(id: u64) -> Self {
        Self(id & !Self::ADDRESS)
    }

    pub fn of_address(address: [u8; 16]) -> Self {
        let [high, low] = halves(address);
        let mix = |half: u64| half.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
        Self(mix(mix(high) ^ low) | Self::ADDRESS)
    }

    pub fn cgroup(self) -> Option<u64> {
        (self.0 & Self::ADDRESS == 0).then_some(self.0)
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Origin {
    pub client: ClientId,
    pub class: ClassId,
    /// The class that its cgroup alone would give it.
    pub cgroup_class: ClassId,
    /// As an array it would be zeroed by a call, which takes stack.
    padding: u16,
    more_padding: u32,
}

impl Origin {
    pub fn new(client: ClientId, by_address: Match, by_cgroup: Match) -> Self {
        let (class, cgroup_class) = (by_address.min(by_cgroup).class(), by_cgroup.class());
        Self { client, class, cgroup_class, padding: 0, more_padding: 0 }
    }
}
