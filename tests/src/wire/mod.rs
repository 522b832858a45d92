//! A client's side of each protocol, one file apiece.

pub mod postgres;
