//! What the probes decide, each in the context of the backend that it decides about.

use super::{Backend, Claims, KEYS, Key, Label, OLD_AFTER, StatementTable, key_id, shape_rule};
use crate::{
    origin::{ClassId, Match},
    shape::{Hash, Kind, ShapeId},
    time::Nanos,
    word::Word,
};

/// A statement has been admitted or refused, and the backend has not been idle since.
const ADMITTED: u64 = 1;
const REFUSED: u64 = 1 << 1;
/// The last statement of this transaction was admitted.
const WAS_ADMITTED: u64 = 1 << 2;
/// This transaction was admitted as heavy. To refuse it now would waste what it has done.
const HEAVY_TRANSACTION: u64 = 1 << 3;

#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Nanos,
    /// The backend's totals: on a CPU, and waiting for one.
    pub cpu: Nanos,
    pub waited: Nanos,
}

/// A statement, as a backend reports it at a Query, a Parse, a Bind or an Execute.
#[derive(Clone, Copy)]
pub struct Request {
    /// The server's number for its state.
    pub state: u32,
    pub shape: ShapeId,
    pub kind: Kind,
    /// The first class that has one of its tags.
    pub tagged: Match,
    pub application: Hash,
}

impl StatementTable {
    /// Whether the statement may run.
    pub fn admit(&self, backend: &Backend, request: &Request, clock: Clock) -> bool {
        let is_same = backend.shape.get() == request.shape.0.into();
        let flags = backend.flags.get();
        if is_same && flags & (ADMITTED | REFUSED) != 0 {
            backend.advance();
            // A Bind may miss its cancel, so the Execute gets one too.
            return flags & ADMITTED != 0 || self.is_stale(clock.now);
        }
        let before = backend.waited.get();
        let waited = if before == 0 { Nanos(0) } else { clock.waited.since(Nanos(before)) };
        self.end(backend, clock);
        backend.running.set(request.state.into());
        backend.shape.set(request.shape.0.into());
        backend.started.set(clock.now.0);
        backend.key.set(0);
        backend.flags.set(flags & HEAVY_TRANSACTION | ADMITTED | WAS_ADMITTED);
        if request.kind == Kind::Exempt || self.is_stale(clock.now) {
            return true;
        }
        // The next rows of a cursor come from an Execute with the same text.
        let is_under_way = flags & HEAVY_TRANSACTION != 0 || is_same && flags & WAS_ADMITTED != 0;
        let admitted = self.judge(backend, request, is_under_way, waited);
        if !admitted {
            backend.flags.set(REFUSED);
        }
        admitted
    }

    /// The backend has reported a state with no statement.
    pub fn rest(&self, backend: &Backend, state: u32, clock: Clock) {
        self.end(backend, clock);
        let in_transaction = u64::from(state) == backend.running.get() + 1;
        let kept = if in_transaction { HEAVY_TRANSACTION | WAS_ADMITTED } else { 0 };
        backend.flags.set(backend.flags.get() & kept);
    }

    /// Whether the daemon wants this very statement cancelled. It is true once for each order.
    pub fn take_order(&self, backend: &Backend, now: Nanos) -> bool {
        let is_due =
            backend.order.compare_exchange(backend.ticket().as_order(), 0) && !self.is_stale(now);
        if is_due {
            backend.key.set(0);
        }
        is_due
    }

    /// A statement's class, and the throttles that apply to it.
    pub fn sort(&self, client: Label, request: &Request) -> (ClassId, [u8; 3]) {
        let application = self.label(request.application);
        let shape = self.label(shape_rule(request.shape));
        let class = client.class.min(application.class).min(shape.class).min(request.tagged);
        let throttles = match request.kind {
            Kind::Exempt => [0; 3],
            Kind::Catalog => [shape.throttle, 0, 0],
            _ => [shape.throttle, application.throttle, client.throttle],
        };
        (class.class(), throttles)
    }

    fn judge(
        &self,
        backend: &Backend,
        request: &Request,
        is_under_way: bool,
        waited: Nanos,
    ) -> bool {
        let (class, throttles) = self.sort(Label::unpack(backend.label.get()), request);
        let place = self.place_of_key(Hash(backend.client.get()), class, request);
        let key = place.map(|place| self.key_at(place));
        let limit = key.map_or(0, |key| key.limit.get());
        let claims = Claims { heavy: limit != 0, throttles };
        self.count(claims, Word::add);
        let limit = if is_under_way { 0 } else { limit };
        let admitted = !self.is_throttled(throttles)
            && key.is_none_or(|key| self.has_room(key, request.shape, limit, waited));
        if admitted {
            self.hand(backend, claims);
            backend.key.set(place.map_or(0, |place| place as u64 + 1));
            backend.flags.or(if claims.heavy { HEAVY_TRANSACTION } else { 0 });
        } else {
            self.count(claims, Word::sub);
        }
        admitted
    }

    fn is_throttled(&self, throttles: [u8; 3]) -> bool {
        throttles.into_iter().any(|number| {
            let throttle = self.throttle(number);
            let is_over = number != 0 && throttle.running.get() > throttle.limit.get();
            if is_over {
                throttle.refused.add(1);
            }
            is_over
        })
    }

    fn has_room(&self, key: &Key, shape: ShapeId, limit: u64, waited: Nanos) -> bool {
        key.last_shape.set(u64::from(shape.0) + 1);
        key.offered.add(1);
        let max_wait = key.max_wait_nanos.get();
        let is_in_time = max_wait == 0 || waited.0 <= max_wait;
        let has_room = limit == 0 || self.heavy.get() <= limit && is_in_time;
        if !has_room {
            key.refused.add(1);
        }
        has_room
    }

    /// Neither a read of the catalogs nor a client that is still unknown counts with any rest, so
    /// they are not refused for what others do.
    pub fn place_of_key(&self, client: Hash, class: ClassId, request: &Request) -> Option<usize> {
        let place = |shape| self.keys.place_of(key_id(client, request.application, class, shape));
        place(Some(request.shape)).or_else(|| {
            (client != Hash(0) && request.kind != Kind::Catalog)
                .then(|| place(None).unwrap_or(KEYS + class.index()))
        })
    }

    /// CPU time is as of the last tick or switch, so what is missing now is charged at the next call.
    fn end(&self, backend: &Backend, clock: Clock) {
        self.hand(backend, Claims::default());
        let used = clock.cpu.since(Nanos(backend.cpu.get()));
        backend.cpu.set(clock.cpu.0);
        backend.waited.set(clock.waited.0);
        let was_running = backend.flags.get() & ADMITTED != 0;
        if was_running && clock.now.since(Nanos(backend.started.get())) > OLD_AFTER {
            backend.key.set(0);
        }
        if let Some(place) = backend.key.get().checked_sub(1) {
            let key = self.key_at(place as usize);
            key.cpu_nanos.add(used.0);
            key.finished.add(was_running.into());
        }
    }
}
