//! Older verifiers refuse a read of stack that was never written, and the compiler is free to emit
//! one for a value that it does not use. So each function begins by zeroing its frame.

/// Call this first in every program and callback. The build trims it to the frame's real size, and
/// fails if a function that has a frame lacks it.
#[inline(always)]
pub fn zero() {
    #[cfg(target_arch = "bpf")]
    // SAFETY: the build turns each store that could hit a live value into a no-op.
    unsafe {
        core::arch::asm!(
            ".irp high, 0, 64, 128, 192, 256, 320, 384, 448",
            ".irp low, 8, 16, 24, 32, 40, 48, 56, 64",
            // `*(u64 *)(r10 - offset) = 0`, which LLVM's assembler does not take before version 4.
            ".quad 0x0a7a | ((0x10000 - \\high - \\low) << 16)",
            ".endr",
            ".endr",
        );
    }
}
