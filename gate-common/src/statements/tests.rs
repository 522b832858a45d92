use super::*;
use crate::{origin::Match, shape::Kind};

const RUNNING: u32 = 2;
const IDLE: u32 = RUNNING - 1;
const IN_TRANSACTION: u32 = RUNNING + 1;
const NOW: Clock = Clock { now: Nanos::millis(5000), cpu: Nanos(0), waited: Nanos(1) };
const CLIENT: Hash = Hash(7);

/// The default class's rest is heavy, with room for one.
fn table() -> Box<StatementTable> {
    // SAFETY: a table is made of integers, and all zeroes is an empty one.
    let table = unsafe { Box::<StatementTable>::new_zeroed().assume_init() };
    table.beat(NOW.now);
    table.rests[0].limit.set(1);
    table
}

fn known(table: &StatementTable, pid: u32) -> &Backend {
    let backend = &table.backends.at(table.enrol(pid, 1).unwrap()).value;
    backend.client.set(CLIENT.0);
    backend
}

fn request(shape: u32, kind: Kind) -> Request {
    let (shape, tagged) = (ShapeId(shape), Match::NONE);
    Request { state: RUNNING, shape, kind, tagged, application: Hash(1) }
}

fn read(shape: u32) -> Request {
    request(shape, Kind::Read)
}

#[test]
fn a_verdict_holds_for_the_bind_and_the_execute_and_counts_once() {
    let table = table();
    let [a, b] = [1, 2].map(|pid| known(&table, pid));
    for _ in 0..3 {
        assert!(table.admit(a, &read(1), NOW) && !table.admit(b, &read(1), NOW));
    }
    table.rest(a, IDLE, NOW);
    assert!(!table.admit(b, &read(1), NOW));
    table.rest(b, IDLE, NOW);
    assert!(table.admit(b, &read(1), NOW));
    let Key { offered, refused, finished, .. } = &table.rests[0];
    assert_eq!([offered, refused, finished].map(Word::get), [3, 1, 1]);
}

#[test]
fn a_transaction_is_refused_at_its_start_or_not_at_all() {
    let table = table();
    let [a, b] = [1, 2].map(|pid| known(&table, pid));
    assert!(table.admit(a, &read(1), NOW));
    table.rest(a, IN_TRANSACTION, NOW);
    assert!(table.admit(b, &read(1), NOW), "one that waits for its client takes no room");
    assert!(table.admit(a, &read(2), NOW));
    table.rest(a, IDLE, NOW);
    assert!(!table.admit(a, &read(2), NOW));
}

#[test]
fn light_keys_catalogs_strangers_and_the_exempt_pass_and_so_does_all_without_a_heartbeat() {
    let table = table();
    assert!(table.admit(known(&table, 1), &read(1), NOW));
    table.keys.claim(key_id(CLIENT, Hash(1), ClassId(0), Some(ShapeId(9))));
    assert!(table.admit(known(&table, 2), &read(9), NOW));
    assert!(table.admit(known(&table, 3), &request(1, Kind::Catalog), NOW));
    assert!(table.admit(known(&table, 4), &request(1, Kind::Exempt), NOW));
    assert!(table.admit(&table.backends.at(table.enrol(5, 1).unwrap()).value, &read(1), NOW));
    assert!(!table.admit(known(&table, 6), &read(1), NOW));
    assert!(table.admit(known(&table, 7), &read(1), Clock { now: Nanos::millis(5401), ..NOW }));
}

#[test]
fn a_heavy_statement_that_has_queued_for_a_cpu_is_refused_though_none_runs() {
    let table = table();
    let (backend, after) = (known(&table, 1), |ms| Clock { waited: Nanos::millis(ms), ..NOW });
    table.rests[0].max_wait_nanos.set(Nanos::millis(3).0);
    for (total, is_admitted) in [(100, true), (104, false), (106, true)] {
        assert_eq!(table.admit(backend, &read(1), after(total)), is_admitted, "{total}");
        table.rest(backend, IDLE, after(total));
    }
}

#[test]
fn no_count_outlives_its_backend() {
    let table = table();
    let rule = table.rules.claim(shape_rule(ShapeId(1)).0).unwrap();
    table.rules.at(rule).value.set(Label { throttle: 3, ..Label::NONE }.pack());
    table.throttle(3).limit.set(1);
    let counts = || [&table.heavy, &table.throttle(3).running].map(Word::get);

    assert!(table.admit(known(&table, 1), &read(1), NOW));
    assert!(!table.admit(known(&table, 2), &read(1), NOW));
    assert_eq!((counts(), table.throttle(3).refused.get()), ([1, 1], 1));
    table.reap(|pid, _| pid == 1);
    assert_eq!(counts(), [0, 0]);

    assert!(table.admit(known(&table, 1), &read(1), NOW));
    table.enrol(1, 2);
    assert_eq!(counts(), [0, 0], "its PID has gone to another");
}

#[test]
fn an_order_or_an_adoption_never_reaches_a_later_statement() {
    let table = table();
    let backend = known(&table, 1);
    let heavy = Claims { heavy: true, ..Claims::default() };
    assert!(!table.take_order(backend, NOW.now));

    let seen = backend.ticket();
    table.adopt(backend, seen, heavy);
    backend.order_cancel(seen);
    assert_eq!(table.heavy.get(), 1);
    assert!(table.take_order(backend, NOW.now) && !table.take_order(backend, NOW.now));

    table.rest(backend, IDLE, NOW);
    table.adopt(backend, seen, heavy);
    backend.order_cancel(seen);
    assert!(table.heavy.get() == 0 && !table.take_order(backend, NOW.now));

    table.admit(backend, &read(1), NOW);
    backend.order_cancel(backend.ticket());
    table.admit(backend, &read(1), NOW);
    assert!(!table.take_order(backend, NOW.now), "a pipeline has gone on to its next Execute");
}
