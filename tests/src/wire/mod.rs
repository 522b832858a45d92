//! A client's side of each protocol, one file apiece.

pub mod postgres;
pub mod scram;
pub mod tls;
