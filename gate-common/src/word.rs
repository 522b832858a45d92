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
    use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_or, atomic_xadd};

    /// x86-64 keeps loads in order, and stores. Elsewhere that takes a barrier, since acquire and
    /// release instructions need Linux 6.15. An atomic on the stack is one, and shares no cache line.
    #[inline(always)]
    fn keep_order() {
        #[cfg(not(bpf_target_arch = "x86_64"))]
        // SAFETY: it changes only the register that it names, and a word that is on the stack.
        unsafe {
            let mut word = 0u64;
            core::arch::asm!(
                "{0} = atomic_fetch_add((u64 *)({1} + 0), {0})",
                inout(reg) 0u64 => _,
                in(reg) &raw mut word,
            );
        }
    }

    impl super::Word {
        pub fn get(&self) -> u64 {
            // SAFETY: the pointer is aligned and valid for as long as `self`.
            let value = unsafe { self.0.as_ptr().read_volatile() };
            keep_order();
            value
        }

        pub fn set(&self, value: u64) {
            keep_order();
            // SAFETY: as in `get`, and the atomic's interior mutability allows the write.
            unsafe { self.0.as_ptr().write_volatile(value) }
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
