//! The real binary in front of real servers. Speed is left to `cargo xtask bench`.

mod abuse;
mod breaker;
mod cancels;
mod classes;
mod cleanup;
mod clients;
mod commands;
mod crashes;
mod drivers;
mod encrypted_refusals;
mod libssl;
mod limits;
mod line;
mod networks;
mod no_harm;
mod operating;
mod package;
mod prometheus;
mod protocol;
mod replay;
mod restarts;
mod servers;
mod storms;
mod support;
mod tools;
mod traps;
