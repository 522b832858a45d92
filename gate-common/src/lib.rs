//! What the kernel side and the daemon share: the table, a connection's states, and the wire.
//!
//! Everything here compiles for BPF, so nothing may panic, allocate or loop without a bound.
#![cfg_attr(not(test), no_std)]
#![cfg_attr(
    target_arch = "bpf",
    feature(core_intrinsics),
    allow(internal_features, unexpected_cfgs)
)]

pub mod abi;
pub mod admit;
pub mod backend;
pub mod commands;
pub mod conn;
#[cfg(test)]
mod fuzz;
pub mod headroom;
pub mod held;
#[cfg(test)]
mod interleavings;
pub mod origin;
pub mod record;
pub mod rejects;
pub mod segment;
pub mod shape;
pub mod slots;
pub mod statements;
pub mod stats;
pub mod table;
pub mod task;
pub mod time;
pub mod wire;
pub mod word;
