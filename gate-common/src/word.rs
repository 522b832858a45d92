//! An atomic integer that works on the host and in BPF, where `core` offers no read-modify-write.

use core::sync::atomic::AtomicU64;

/// 64 bits that the kernel side and the daemon may change at the same time.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    /// Subtracts, and returns the value from before.
    pub fn sub(&self, value: u64) -> u64 {
        self.add(value.wrapping_neg())
    }
}

#[cfg(not(target_arch = "bpf"))]
mod host {
    use core::sync::atomic::{
        AtomicU64,
        Ordering::{Release, SeqCst},
    };

    impl super::Word {
        fn atomic(&self) -> &AtomicU64 {
            #[cfg(test)]
            crate::interleavings::race::before_access(self);
            &self.0
        }

        pub fn get(&self) -> u64 {
            self.atomic().load(SeqCst)
        }

        /// Call it after reading a word that vouches for others, such as a tag or an id. They are
        /// then read no earlier. Here every read is so already.
        pub fn acquire(&self) {}

        pub fn set(&self, value: u64) {
            self.atomic().store(value, Release);
        }

        /// Adds, and returns the value from before.
        pub fn add(&self, value: u64) -> u64 {
            self.atomic().fetch_add(value, SeqCst)
        }

        /// Sets bits, and returns the value from before.
        pub fn or(&self, bits: u64) -> u64 {
            self.atomic().fetch_or(bits, SeqCst)
        }

        /// True for the winner.
        pub fn compare_exchange(&self, from: u64, to: u64) -> bool {
            self.atomic().compare_exchange(from, to, SeqCst, SeqCst).is_ok()
        }
    }
}

#[cfg(target_arch = "bpf")]
mod bpf {
    use core::intrinsics::{
        AtomicOrdering::SeqCst, atomic_cxchg, atomic_or, atomic_xadd, atomic_xchg,
    };

    /// x86-64 keeps loads in order, and stores. Elsewhere only a full atomic does, since acquire
    /// and release instructions need Linux 6.15.
    const IS_ORDERED: bool = cfg!(bpf_target_arch = "x86_64");

    impl super::Word {
        pub fn get(&self) -> u64 {
            // SAFETY: the pointer is aligned and valid for as long as `self`.
            unsafe { self.0.as_ptr().read_volatile() }
        }

        pub fn acquire(&self) {
            if !IS_ORDERED {
                self.add(0);
            }
        }

        pub fn set(&self, value: u64) {
            // SAFETY: as in `get`, and the atomic's interior mutability allows the write.
            unsafe {
                if IS_ORDERED {
                    self.0.as_ptr().write_volatile(value);
                } else {
                    atomic_xchg::<u64, { SeqCst }>(self.0.as_ptr(), value);
                }
            }
        }

        pub fn add(&self, value: u64) -> u64 {
            // SAFETY: as in `set`.
            unsafe { atomic_xadd::<u64, u64, { SeqCst }>(self.0.as_ptr(), value) }
        }

        pub fn or(&self, bits: u64) -> u64 {
            // SAFETY: as in `set`.
            unsafe { atomic_or::<u64, u64, { SeqCst }>(self.0.as_ptr(), bits) }
        }

        pub fn compare_exchange(&self, from: u64, to: u64) -> bool {
            // SAFETY: as in `set`.
            unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(self.0.as_ptr(), from, to).1 }
        }
    }
}
