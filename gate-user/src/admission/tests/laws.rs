//! What must hold of CoDel, the limit, the queue and the probe.

use std::time::{Duration, Instant};

use gate_common::origin::ClientId;
use proptest::prelude::*;

use super::{cases, load};
use crate::admission::{
    Policy, Probing, Queue, Valve, Waiter,
    codel::{Backlog, Codel, RESERVE},
    limit::{Aim, Law, Usage},
    queue::MAX_VALVES,
};

fn usage(cpus: f64, runnable: f64, holders: u32, waiting: bool) -> Usage {
    let turnover = holders.into();
    let (finished, held) = (turnover, Duration::ZERO);
    Usage {
        cpus,
        runnable,
        holders,
        lapsed: 0,
        turnover,
        finished,
        held,
        waiting,
        over_limit: false,
    }
}

proptest! {
    #![proptest_config(cases(256))]

    /// Each call drops, or leaves the next step in the future, and only drops raise the count.
    #[test]
    fn codel_never_spins(excess in 0.0..1e5, steps in prop::collection::vec((0..2_000_000u64, 0..50usize), 1..30)) {
        let start = Instant::now();
        let (mut codel, mut now) = (Codel::new(&Policy::default(), start), start);
        codel.jump(excess, 0, now);
        for (micros, mut len) in steps {
            now += Duration::from_micros(micros);
            let (most, before) = (codel.count() as usize + len, len);
            // Over the target, and not so late that it is dropped whatever the pace.
            let oldest = now.checked_sub(2 * Policy::default().target);
            while codel.should_drop(Backlog { len, oldest }, now) {
                len -= 1;
            }
            prop_assert!(len >= RESERVE.min(before));
            prop_assert!((1..=most - len).contains(&(codel.count() as usize)));
            let long = Backlog { len: 1000, oldest };
            prop_assert!(!codel.should_drop(long, now));
        }
    }

    #[test]
    fn the_limit_settles_wherever_it_has_been(
        cpus in prop::sample::select(&[0.25f64, 1.0, 128.0]),
        past in prop::collection::vec((0.0..500.0, 0..500u32, any::<bool>(), any::<bool>()), 0..100),
    ) {
        let mut law = Law::new(cpus);
        let (floor, rest) = (cpus.ceil() as u32 + 1, law.limit());
        for (runnable, holders, waiting, tight) in past {
            law.update(usage(cpus, runnable, holders, waiting), if tight { Aim::Tight } else { Aim::Loose });
            prop_assert!(law.limit() >= floor);
        }
        for _ in 0..20 {
            law.update(usage(cpus, law.limit().into(), law.limit(), true), Aim::Tight);
        }
        prop_assert_eq!(law.limit(), floor);
        law.update(usage(cpus, 0.0, 0, false), Aim::Loose);
        prop_assert_eq!(law.limit(), rest);
    }
}

#[test]
fn valves_are_bounded_and_forgotten_and_so_are_waiters_that_have_gone() {
    let (now, count) = (Instant::now(), 3 * MAX_VALVES as u64);
    let mut queue = Queue::new(now);
    for client in 1..=count {
        let valve = Valve { client: ClientId(client), ..Valve::default() };
        queue.push(Waiter { since: now, valve, item: client }, now);
    }
    assert_eq!(queue.valves().count(), MAX_VALVES + 1);
    queue.retain(|client| client % 2 == 0, now);
    assert_eq!(std::iter::from_fn(|| queue.pop_next(false, now)).count() as u64, count / 2);
    queue.tick(Duration::from_secs(60), now);
    assert_eq!(queue.valves().count(), 0);
}

#[test]
fn the_tls_probe_rests_while_it_is_costly_and_not_needed() {
    let mut probing = Probing::default();
    let mut ticks_on = |replies, needed| {
        (0..100).filter(|_| probing.update(&load(1.0, 1.0, 8.0), replies, needed)).count()
    };
    assert_eq!(ticks_on(100, false), 100);
    assert_eq!(ticks_on(1000, false), 2);
    assert_eq!(ticks_on(1000, true), 100);
    assert_eq!([ticks_on(1000, false), ticks_on(100, false)], [2, 98]);
}

#[test]
fn sleepers_beyond_the_limit_do_not_keep_it_down_while_the_cpus_have_room() {
    let mut law = Law::new(1.0);
    for _ in 0..5 {
        law.update(Usage { over_limit: true, ..usage(1.0, 0.5, 6, true) }, Aim::Tight);
    }
    assert!(law.limit() > 6, "{}", law.limit());
}
