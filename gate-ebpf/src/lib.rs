//! The kernel side: one thin file per hook. What they decide is in `gate-common`.
//!
//! The verifier checks every pointer here again when the programs are loaded.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]

mod accept;
mod callers;
mod cancel;
mod close;
mod commands;
mod dispatch;
mod egress;
mod env;
mod ingress;
mod lookup;
mod maps;
mod origin;
mod park;
mod sched;
mod socket;
mod stack;
mod statement;
mod time_wait;
mod tls;
mod turnover;

/// The kernel lets only programs under a licence compatible with its own read its structures.
#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Never reached: the verifier refuses a program that could get here.
#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
