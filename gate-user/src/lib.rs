//! dbweir: an eBPF admission gate that keeps a database answering under overload.
//!
//! The product is the binary. This is a library only so that benchmarks can reach `admission`.

pub mod activity;
pub mod admission;
pub mod cli;
mod config;
mod daemon;
mod explain;
mod health;
mod kernel;
mod metrics;
mod servers;
mod snapshot;
mod state_file;
