//! A client's side of each protocol, one file apiece.

mod http;
mod link;
pub mod mysql;
pub mod postgres;
mod redis;
pub mod scram;
mod tcp;
pub mod tls;

use std::{error::Error, fmt, io};

pub use link::{Destination, Link};

/// Stands for the message of a refusal that had none.
pub const RESET: &str = "connection reset";

/// "Too many connections", from the gate or from the server. It travels inside an [`io::Error`].
#[derive(Debug)]
pub struct Refusal(pub String);

impl Refusal {
    pub fn inside(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    fn error(message: impl Into<String>) -> io::Error {
        io::Error::other(Self(message.into()))
    }

    /// Takes a reset for a refusal, and leaves any other error as it is.
    fn if_reset(error: io::Error) -> io::Error {
        match error.kind() {
            io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Self::error(RESET),
            _ => error,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Refusal {}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
