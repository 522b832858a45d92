//! What a running statement counts towards.
//!
//! A count is raised before a ticket names it, and lowered by whoever wins the swap that takes the
//! ticket away. So counts cannot drift, whether a statement ends or its backend dies.

use super::{Backend, StatementTable};
use crate::word::Word;

/// The daemon swaps a ticket twice a tick at most, so the probe loses no more races than that.
const SWAP_TRIES: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claims {
    pub heavy: bool,
    /// Numbers of throttles, or zeroes.
    pub throttles: [u8; 3],
}

/// Claims, and above them a count of the backend's reports, so that no ticket is like the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64);

impl Ticket {
    pub fn claims(self) -> Claims {
        let [heavy, a, b, c] = (self.0 as u32).to_le_bytes();
        Claims { heavy: heavy != 0, throttles: [a, b, c] }
    }

    fn with(self, Claims { heavy, throttles: [a, b, c] }: Claims) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(u32::from_le_bytes([heavy.into(), a, b, c])))
    }

    fn next(self) -> Self {
        Self(self.0.wrapping_add(1 << 32))
    }

    /// Never zero, which is no order.
    pub(super) fn as_order(self) -> u64 {
        self.0 >> 32 << 32 | 1
    }
}

impl Backend {
    pub fn ticket(&self) -> Ticket {
        Ticket(self.ticket.get())
    }

    /// Asks for a cancel of the statement that had this ticket, and of no later one.
    pub fn order_cancel(&self, ticket: Ticket) {
        self.order.set(ticket.as_order());
    }

    /// True if the backend has acted on the order already.
    pub fn withdraw_order(&self) -> bool {
        let order = self.order.get();
        order == 0 || !self.order.compare_exchange(order, 0)
    }

    /// Voids any order, and keeps the claims.
    pub(super) fn advance(&self) {
        self.ticket.add(Ticket(0).next().0);
    }
}

impl StatementTable {
    pub(super) fn count(&self, claims: Claims, change: impl Fn(&Word, u64) -> u64) {
        if claims.heavy {
            change(&self.heavy, 1);
        }
        for number in claims.throttles {
            if number != 0 {
                change(&self.throttle(number).running, 1);
            }
        }
    }

    /// Gives a backend claims that have been counted, and releases those that it had.
    pub(super) fn hand(&self, backend: &Backend, claims: Claims) {
        let mut released = claims;
        for _ in 0..SWAP_TRIES {
            let before = backend.ticket();
            if backend.ticket.compare_exchange(before.0, before.next().with(claims).0) {
                released = before.claims();
                break;
            }
        }
        self.count(released, Word::sub);
    }

    /// Changes the claims of a statement that is running, unless it has ended since it was `seen`.
    pub fn adopt(&self, backend: &Backend, seen: Ticket, claims: Claims) {
        self.count(claims, Word::add);
        let swapped = backend.ticket.compare_exchange(seen.0, seen.with(claims).0);
        self.count(if swapped { seen.claims() } else { claims }, Word::sub);
    }

    /// The place of the backend with this PID and stamp, made afresh if it was another's.
    pub fn enrol(&self, pid: u32, born: u64) -> Option<usize> {
        let place = self.backends.claim(pid.into())?;
        let backend = &self.backends.at(place).value;
        if backend.born.get() != born {
            self.clear(backend);
            backend.born.set(born);
        }
        Some(place)
    }

    /// Forgets the backends of which `is_gone` is true, given a PID and its entry.
    pub fn reap(&self, mut is_gone: impl FnMut(u32, &Backend) -> bool) {
        for entry in self.backends.taken() {
            if is_gone(entry.id.get() as u32, &entry.value) {
                self.clear(&entry.value);
                entry.value.born.set(0);
                entry.id.set(0);
            }
        }
    }

    fn clear(&self, backend: &Backend) {
        self.hand(backend, Claims::default());
        backend.client.set(0);
        backend.label.set(0);
        backend.started.set(0);
        backend.flags.set(0);
        backend.key.set(0);
        backend.waited.set(0);
    }
}
