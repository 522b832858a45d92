//! Any other server. Only new connections are gated.

use super::{Facts, Refusal, Wire};

pub struct Tcp;

impl Wire for Tcp {
    const FACTS: Facts = Facts {
        name: "tcp",
        servers: &[],
        single_threaded: false,
        goodbye: None,
        refusal: Refusal::Reset,
    };
}
