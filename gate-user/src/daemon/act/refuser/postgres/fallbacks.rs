//! Picks out a plaintext login that only follows from a refusal under TLS.
//!
//! Some clients that prefer TLS try plaintext after any failure: pgx does, and so does libpq when
//! the handshake fails. No choice of words stops them, and the second attempt may well be admitted.
//! So for a while after such a refusal, plaintext logins are checked, and the retries cut off.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use gate_common::origin::ClientId;

/// A retry comes at once, but its SYN may wait.
pub const RETRY_WITHIN: Duration = Duration::from_secs(5);
/// How long a client's habits are remembered.
const HABIT_FOR: Duration = Duration::from_secs(600);
const MAX_FACTS: usize = 8192;

/// Stands for the user, the database and all else in a StartupMessage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoginId(pub u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fact {
    AsksForTls,
    /// With None, the refusal came before the login could be read.
    MayRetry(Option<LoginId>),
    ChoosesPlaintext(LoginId),
}

/// With the time when each fact expires.
#[derive(Default)]
pub struct Fallbacks(HashMap<(ClientId, Fact), Instant>);

impl Fallbacks {
    pub fn asked_for_tls(&mut self, client: ClientId, now: Instant) {
        self.note(client, Fact::AsksForTls, now);
    }

    pub fn uses_tls(&self, client: ClientId, now: Instant) -> bool {
        self.holds(client, Fact::AsksForTls, now)
    }

    pub fn may_retry(&mut self, client: ClientId, login: Option<LoginId>, now: Instant) {
        self.note(client, Fact::MayRetry(login), now);
    }

    /// An application that never encrypts must not suffer for another at the same address.
    pub fn refused_in_plaintext(&mut self, client: ClientId, login: LoginId, now: Instant) {
        if !self.is_retry(client, login, now) {
            self.note(client, Fact::ChoosesPlaintext(login), now);
        }
    }

    pub fn is_retry(&self, client: ClientId, login: LoginId, now: Instant) -> bool {
        let holds = |fact| self.holds(client, fact, now);
        (holds(Fact::MayRetry(Some(login))) || holds(Fact::MayRetry(None)))
            && !holds(Fact::ChoosesPlaintext(login))
    }

    fn holds(&self, client: ClientId, fact: Fact, now: Instant) -> bool {
        self.0.get(&(client, fact)).is_some_and(|&until| now < until)
    }

    fn note(&mut self, client: ClientId, fact: Fact, now: Instant) {
        if self.0.len() >= MAX_FACTS {
            // Habits are soon learnt again.
            self.0.retain(|(_, fact), &mut until| matches!(fact, Fact::MayRetry(_)) && now < until);
            if self.0.len() > MAX_FACTS / 2 {
                self.0.clear();
            }
        }
        let lasts = if matches!(fact, Fact::MayRetry(_)) { RETRY_WITHIN } else { HABIT_FOR };
        self.0.insert((client, fact), now + lasts);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: ClientId = ClientId(1);
    const APP: LoginId = LoginId(1);
    const CRON: LoginId = LoginId(2);

    #[test]
    fn only_the_refused_login_is_cut_off_and_not_for_long() {
        let (mut fallbacks, now) = (Fallbacks::default(), Instant::now());
        fallbacks.may_retry(HOST, Some(APP), now);
        // A retry that is shed in its turn teaches nothing.
        fallbacks.refused_in_plaintext(HOST, APP, now);
        assert!(fallbacks.is_retry(HOST, APP, now));
        assert!(!fallbacks.is_retry(HOST, CRON, now));
        assert!(!fallbacks.is_retry(ClientId(2), APP, now));
        assert!(!fallbacks.is_retry(HOST, APP, now + RETRY_WITHIN));
    }

    #[test]
    fn after_a_reset_only_logins_known_for_plaintext_pass() {
        let (mut fallbacks, now) = (Fallbacks::default(), Instant::now());
        fallbacks.refused_in_plaintext(HOST, CRON, now);
        fallbacks.may_retry(HOST, None, now);
        assert!(fallbacks.is_retry(HOST, APP, now) && !fallbacks.is_retry(HOST, CRON, now));
    }
}
