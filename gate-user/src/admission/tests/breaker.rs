//! When parking itself does harm.

use std::time::Instant;

use crate::admission::{Handshakes, Harm, Replays, TICK, breaker::Breaker};

#[test]
fn missed_replays_stop_parking_for_a_while_that_doubles() {
    let (mut breaker, mut now) = (Breaker::default(), Instant::now());
    for ticks in [50, 100] {
        breaker.watch_replays(Replays { sent: 3, missed: 3, hooks_moved: false }, now);
        now += TICK * ticks;
        assert_eq!(
            [now - TICK, now].map(|at| breaker.harm(at)),
            [Some(Harm::ReplaysMissing), None]
        );
    }
}

#[test]
fn a_few_misses_among_many_change_nothing_and_nor_do_those_after_a_restart() {
    for replays in [
        Replays { sent: 50, missed: 1, hooks_moved: false },
        Replays { sent: 50, missed: 50, hooks_moved: true },
    ] {
        let (mut breaker, now) = (Breaker::default(), Instant::now());
        (0..50).for_each(|_| breaker.watch_replays(replays, now));
        assert_eq!(breaker.harm(now), None);
    }
}

#[test]
fn only_handshakes_that_come_to_nothing_are_a_flood() {
    let is_flood = |begun, completed, reset, waiting| {
        let (mut breaker, seen) = (Breaker::default(), Handshakes { begun, completed, reset });
        (0..3).for_each(|_| breaker.watch_handshakes(seen, waiting, 1.0));
        breaker.harm(Instant::now()) == Some(Harm::SynFlood)
    };
    assert!(is_flood(160, 3, 0, true), "nobody answers");
    assert!(is_flood(20_000, 3, 19_997, true), "too many, though each is reset");
    assert!(!is_flood(160, 3, 0, false), "it harms nobody");
    assert!(!is_flood(160, 3, 157, true), "clients that gave up");
    assert!(!is_flood(20_000, 19_000, 0, true), "a storm");
    assert!(!is_flood(0, 0, 0, true), "a full backlog");
}
