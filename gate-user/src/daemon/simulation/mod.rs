//! The gate in simulated time: the real `admission`, table, connection states, sweep and census,
//! around a model of the CPUs and the clients.

mod classes;
mod hooks;
mod laws;
mod many_cpus;
mod plots;
mod pools;
mod sim;
mod storms;
mod yielding;
