//! Talks to people: the control socket, `/metrics` and the log.

mod clients;
pub mod control;
pub mod http;
pub mod log;

use std::sync::{Arc, Mutex};

use super::supervisor::Supervisor;

/// Only the main thread's tasks share this.
pub type Gates = Arc<Mutex<Supervisor>>;
