use std::{sync::Barrier, thread};

use proptest::prelude::*;

use super::*;
use crate::slots::Count;

pub(crate) const NOW: Nanos = Nanos::millis(10_000);

pub(crate) fn table(width: u32) -> Box<Table> {
    // SAFETY: a table is made of integers only.
    let table = unsafe { Box::<Table>::new_zeroed().assume_init() };
    table.beat(NOW);
    Lane::ALL.iter().for_each(|&lane| table.slots(lane).set_width(width));
    table
}

/// The addresses of all that comes before the lanes.
pub(crate) fn settings(table: &Table) -> core::ops::Range<usize> {
    core::ptr::from_ref(table).addr()..table.lanes.as_ptr().addr()
}

/// Takes a slot or joins the waiters, as ingress does.
pub(crate) fn enter(table: &Table, lane: Lane, hint: u64) -> RecordId {
    let entry = table.claim(lane, hint, NOW).unwrap();
    assert!(entry.try_take() || entry.shift(State::Waiting));
    entry.id
}

fn recount(table: &Table) -> Count {
    let count =
        |states: &[State]| table.entries().filter(|e| states.contains(&e.state())).count() as u32;
    Count { holders: count(&[State::Granted, State::Holding]), waiters: count(&[State::Waiting]) }
}

#[test]
fn a_free_slot_is_not_taken_past_a_waiter() {
    let table = table(1);
    let holder = enter(&table, Lane::Requests, 1);
    enter(&table, Lane::Requests, 2);
    assert!(table.find(holder).unwrap().finish(table.stats(0), NOW), "the daemon must be woken");
    let late = enter(&table, Lane::Requests, 3);
    assert_eq!(table.find(late).unwrap().state(), State::Waiting);
}

#[test]
fn an_old_id_does_not_name_the_records_next_user() {
    let table = table(1);
    let old = enter(&table, Lane::Requests, 7);
    let stale = table.find(old).unwrap();
    stale.finish(table.stats(0), NOW);
    let new = enter(&table, Lane::Requests, 7);
    assert_eq!(old.index(), new.index());
    assert!(table.find(old).is_none());
    assert!(!stale.shift(State::Free));
    assert_eq!(table.slots(Lane::Requests).count(), Count { holders: 1, waiters: 0 });
}

#[test]
fn a_flood_of_newcomers_leaves_records_for_requests() {
    let table = table(0);
    let mut hints = 0..;
    let mut claim =
        |lane| table.claim(lane, hints.next().unwrap(), NOW).map(|e| e.shift(State::Waiting));
    while table.slots(Lane::Newcomers).count().waiters < MAX_WAITERS_IN_LANE {
        claim(Lane::Newcomers);
    }
    assert!((0..1000).filter_map(|_| claim(Lane::Requests)).count() >= 995);
}

#[test]
fn a_close_that_races_with_a_grant_and_a_lapse_leaks_nothing() {
    let table = table(0);
    let ids: Vec<_> = (0..4000).map(|hint| enter(&table, Lane::Requests, hint)).collect();
    let start = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            start.wait();
            for &id in &ids {
                table.find(id).map(|entry| entry.end_wait(State::Granted, NOW));
                table.find(id).map(|entry| entry.lapse(State::Lapsed, table.stats(1), NOW));
            }
        });
        start.wait();
        for &id in &ids {
            table.find(id).unwrap().finish(table.stats(0), NOW);
        }
    });
    assert_eq!(table.slots(Lane::Requests).count(), Count::default());
    assert_eq!(table.entries().count(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    /// Each step acts on a view that may be out of date, as a racing CPU's would be.
    #[test]
    fn no_slot_leaks_and_no_wake_up_is_lost(width in 1..4u32, steps in prop::collection::vec((0..5u8, any::<prop::sample::Index>()), 1..200)) {
        let table = table(width);
        let (slots, stats) = (table.slots(Lane::Requests), table.stats(0));
        let mut views = vec![table.find(enter(&table, Lane::Requests, 0)).unwrap()];
        for (hint, (step, pick)) in (0..).zip(steps) {
            let view = *pick.get(&views);
            match step {
                0 => views.extend(table.find(enter(&table, Lane::Requests, hint % 40))),
                1 => views.extend(table.find(view.id)),
                2 => drop(view.end_wait(State::Granted, NOW)),
                3 => drop(view.lapse(State::Lapsed, stats, NOW)),
                _ => {
                    let could_grant = slots.can_grant();
                    let wake = view.finish(stats, NOW);
                    prop_assert!(wake || could_grant || !slots.can_grant());
                }
            }
            prop_assert_eq!(slots.count(), recount(&table));
        }
        for view in views {
            view.finish(stats, NOW);
        }
        prop_assert_eq!(slots.count(), Count::default());
        prop_assert!(table.claimed.iter().all(|word| word.get() == 0));
    }
}
