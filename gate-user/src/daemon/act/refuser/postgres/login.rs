//! What a StartupMessage tells of its client, and which error is safe to send it.
//!
//! libpq answers any error but `57P03` under TLS by trying again in plaintext, unless the error
//! follows authentication. It goes on to its next host only after `57P03`. But its `PQping` reports
//! `57P03` as a server that is down, and on a primary that could start a failover.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use gate_common::wire::postgres::{REFUSAL, STANDBY_REFUSAL};

use super::{super::headroom, fallbacks::LoginId};

/// The server sends this too before it finds that only reserved connections are left.
const AUTHENTICATION_OK: &[u8] = b"R\0\0\0\x08\0\0\0\0";

#[derive(Debug, Default)]
pub struct Login {
    /// Names and values in turn, each ended by a zero.
    parameters: Vec<u8>,
}

impl Login {
    pub fn new(parameters: Vec<u8>) -> Self {
        Self { parameters }
    }

    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut words = self.parameters.split(|&byte| byte == 0);
        std::iter::from_fn(move || words.next().zip(words.next()))
            .take_while(|(name, _)| !name.is_empty())
    }

    fn get(&self, wanted: &str) -> Option<&[u8]> {
        self.pairs().find(|(name, _)| *name == wanted.as_bytes()).map(|(_, value)| value)
    }

    /// pgx sends its parameters in another order each time.
    pub fn id(&self) -> LoginId {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        LoginId(self.pairs().fold(0, |id, pair| id ^ hasher.hash_one(pair)))
    }

    pub fn is_replica(&self) -> bool {
        self.get("replication").is_some_and(|it| !matches!(it, b"false" | b"off" | b"no" | b"0"))
    }

    /// JDBC and asyncpg each have a spelling that libpq never uses.
    fn may_be_libpq(&self) -> bool {
        self.get("DateStyle").is_none() && self.get("client_encoding") != Some(b"'utf-8'")
    }

    pub fn refusal(&self, is_encrypted: bool, is_standby: bool, for_headroom: bool) -> Vec<u8> {
        let [usual, on_standby] = if for_headroom {
            headroom::POSTGRES.each_ref().map(Vec::as_slice)
        } else {
            [REFUSAL, STANDBY_REFUSAL]
        };
        if !self.may_be_libpq() {
            usual.into()
        } else if is_standby && self.get("application_name") != Some(b"pg_isready") {
            on_standby.into()
        } else if is_encrypted {
            [AUTHENTICATION_OK, usual].concat()
        } else {
            usual.into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(parameters: &str) -> Login {
        Login::new(format!("{parameters}  ").replace(' ', "\0").into())
    }

    #[test]
    fn only_libpq_on_a_standby_is_sent_to_its_next_host() {
        let late = [AUTHENTICATION_OK, REFUSAL].concat();
        let psql = login("user app application_name psql");
        assert_eq!(psql.refusal(false, false, false), REFUSAL);
        assert_eq!(psql.refusal(true, false, false), late);
        assert_eq!(psql.refusal(true, true, false), STANDBY_REFUSAL);
        assert_eq!(login("user app application_name pg_isready").refusal(true, true, false), late);
        for other in ["user app DateStyle ISO", "client_encoding 'utf-8' user app"] {
            assert_eq!(login(other).refusal(true, true, false), REFUSAL);
        }
    }

    #[test]
    fn a_value_is_not_taken_for_a_name() {
        assert_eq!(login("user DateStyle database app").get("DateStyle"), None);
    }
}
