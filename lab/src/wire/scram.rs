//! A client's side of SCRAM-SHA-256.
//!
//! postgres-protocol's salts the password anew for each login, which takes milliseconds by design.
//! One CPU could not then play a storm of clients, so this salts it once.

use std::{
    collections::HashMap,
    fmt, io,
    num::NonZeroU32,
    sync::{Arc, Mutex},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use ring::{
    digest::{SHA256, digest},
    hmac::{self, HMAC_SHA256, Key, Tag},
    pbkdf2::{self, PBKDF2_HMAC_SHA256},
    rand::{self, SystemRandom},
};

/// Says that the client does no channel binding.
const HEADER: &str = "n,,";

type Salting = (Vec<u8>, NonZeroU32);

/// Clones share the work of salting.
#[derive(Clone)]
pub struct Password {
    text: Arc<str>,
    salted: Arc<Mutex<HashMap<Salting, [u8; 32]>>>,
}

impl Password {
    pub fn new(text: &str) -> Self {
        // As in PostgreSQL, a password that cannot be normalized is taken as it is.
        let text = stringprep::saslprep(text).unwrap_or(text.into());
        Self { text: text.into(), salted: Arc::default() }
    }

    fn salted(&self, salting: Salting) -> [u8; 32] {
        *self.salted.lock().unwrap().entry(salting).or_insert_with_key(|(salt, rounds)| {
            let mut salted = [0; 32];
            pbkdf2::derive(PBKDF2_HMAC_SHA256, *rounds, salt, self.text.as_bytes(), &mut salted);
            salted
        })
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Password").finish_non_exhaustive()
    }
}

/// One login. The server's own proof is not checked, any more than its certificate is.
pub(super) struct Exchange {
    nonce: String,
}

impl Exchange {
    pub fn new() -> Self {
        let random = rand::generate::<[u8; 18]>(&SystemRandom::new());
        Self { nonce: STANDARD.encode(random.expect("the kernel gives random bytes").expose()) }
    }

    pub fn greeting(&self) -> String {
        format!("{HEADER}n=,r={}", self.nonce)
    }

    pub fn answer(&self, challenge: &str, password: &Password) -> io::Result<String> {
        let field = |name| challenge.split(',').find_map(|field| field.strip_prefix(name));
        let parse = || {
            let salting = (STANDARD.decode(field("s=")?).ok()?, field("i=")?.parse().ok()?);
            Some((field("r=").filter(|nonce| nonce.starts_with(&self.nonce))?, salting))
        };
        let (nonce, salting) =
            parse().ok_or_else(|| io::Error::other("the SCRAM challenge is malformed"))?;

        let answer = format!("c={},r={nonce}", STANDARD.encode(HEADER));
        let transcript = format!("n=,r={},{challenge},{answer}", self.nonce);
        let key = sign(&password.salted(salting), "Client Key");
        let signature = sign(digest(&SHA256, key.as_ref()).as_ref(), &transcript);
        let proof = key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b);
        Ok(format!("{answer},p={}", STANDARD.encode(Vec::from_iter(proof))))
    }
}

fn sign(key: &[u8], text: &str) -> Tag {
    hmac::sign(&Key::new(HMAC_SHA256, key), text.as_bytes())
}
