//! HTTP/1. Only new connections are gated.

use super::{Facts, Refusal, Wire};

pub struct Http;

impl Wire for Http {
    const FACTS: Facts =
        Facts { name: "http", parks_requests: false, refusal: Refusal::InReply(REFUSAL) };
}

const REFUSAL: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\n\
    Retry-After: 1\r\n\
    Connection: close\r\n\
    Content-Type: text/plain\r\n\
    Content-Length: 50\r\n\
    \r\n\
    dbweir: the server is overloaded, try again later\n";

#[cfg(test)]
mod tests {
    #[test]
    fn the_refusal_states_its_length() {
        let (head, body) = str::from_utf8(super::REFUSAL).unwrap().split_once("\r\n\r\n").unwrap();
        assert!(head.ends_with(&format!("Content-Length: {}", body.len())));
    }
}
