//! FNV-1a, which takes a byte at a time and can be computed for a keyword at compile time.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Hash(pub u64);

impl Hash {
    pub const EMPTY: Self = Self(0xcbf2_9ce4_8422_2325);
    const PRIME: u64 = 0x0000_0100_0000_01b3;

    pub const fn of(bytes: &[u8]) -> Self {
        let (mut hash, mut at) = (Self::EMPTY, 0);
        while at < bytes.len() {
            (hash, at) = (hash.byte(bytes[at]), at + 1);
        }
        hash
    }

    pub const fn byte(self, byte: u8) -> Self {
        Self((self.0 ^ byte as u64).wrapping_mul(Self::PRIME))
    }

    /// A product carries changes upwards only, so the high half is folded back in.
    pub const fn word(self, word: u64) -> Self {
        let product = (self.0 ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(product ^ product >> 32)
    }
}
