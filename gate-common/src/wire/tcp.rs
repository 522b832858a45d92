//! Any other server. Only new connections are gated.

use super::{Facts, Refusal, Wire};

pub struct Tcp;

impl Wire for Tcp {
    const FACTS: Facts = Facts { name: "tcp", parks_requests: false, refusal: Refusal::Reset };
}
