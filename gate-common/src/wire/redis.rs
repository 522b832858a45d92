//! Redis and Valkey. Their clients pipeline and block, so only new connections are gated.

use super::{Facts, Refusal, Wire};

pub struct Redis;

impl Wire for Redis {
    const FACTS: Facts = Facts {
        name: "redis",
        parks_requests: false,
        // Clients match this text, so it cannot name the gate. Sent any sooner, it makes redis-py
        // take the connection for a dirty one, and report that instead.
        refusal: Refusal::InReply(b"-ERR max number of clients reached\r\n"),
    };
}
