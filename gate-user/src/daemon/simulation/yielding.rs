//! Long statements give way to short ones, and less important to more, against no gate.

use std::time::Duration;

use proptest::prelude::*;

use super::sim::*;
use crate::admission::{Policy, Wait, tests::cases};

const LOOKUPS: u64 = 1;
const REPORTS: u64 = 2;

fn pool(client: u64, priority: i64, think: u64, cpu: u64) -> Job {
    Job { think: millis(think), ..Job::pooled(millis(cpu)) }.from(client, priority, Wait::Bounded)
}

/// Each client's p99 and throughput with the gate, over those without.
fn against_no_gate(cpus: f64, set_up: impl Fn(&mut Sim)) -> [(f64, f64); 2] {
    let [with, without] = [Policy::default(), observing()].map(|policy| {
        let mut sim = Sim::with(policy, cpus, 1);
        set_up(&mut sim);
        sim.run(4.0);
        let ticks = sim.run(8.0);
        [LOOKUPS, REPORTS].map(|client| latencies(ticks, client))
    });
    [0, 1].map(|at| {
        let (with, without): (&[Duration], &[Duration]) = (&with[at], &without[at]);
        (p99(with).div_duration_f64(p99(without)), with.len() as f64 / without.len() as f64)
    })
}

#[test]
fn lookups_run_as_if_alone_beside_reports_which_get_what_is_left() {
    for cpus in [1.0, 16.0] {
        let [lookups, reports] = against_no_gate(cpus, |sim| {
            sim.burst(pool(LOOKUPS, 50, 100, 2), 5 * cpus as usize);
            sim.burst(pool(REPORTS, 50, 0, 100), 12 * cpus as usize);
        });
        assert!(lookups.0 < 0.4 && reports.1 > 0.93, "{cpus} CPUs: {lookups:?} {reports:?}");
    }
}

#[test]
fn a_less_important_class_yields_even_with_short_statements() {
    let [first, rest] = against_no_gate(1.0, |sim| {
        sim.burst(pool(LOOKUPS, 0, 200, 2), 2);
        sim.burst(pool(REPORTS, 50, 0, 3), 64);
    });
    assert!(first.0 < 0.1 && rest.1 > 0.95, "{first:?} {rest:?}");
}

#[test]
fn nothing_is_given_away_to_a_neighbour() {
    for sessions in [8, 40] {
        let [_, reports] = against_no_gate(1.0, |sim| {
            sim.neighbours = 1;
            sim.burst(pool(LOOKUPS, 50, 500, 1), 1);
            sim.burst(pool(REPORTS, 50, 0, 20), sessions);
        });
        assert!(reports.1 > 0.95, "{sessions} sessions: {reports:?}");
    }
}

/// Those in their first quantum would overtake them, and no short statement would gain by it.
#[test]
fn statements_that_are_barely_long_keep_their_pace() {
    for (sessions, cost) in [(4, 6), (10, 5), (10, 8)] {
        let [_, queries] = against_no_gate(1.0, |sim| {
            sim.burst(pool(LOOKUPS, 50, 100, 1), 2);
            sim.burst(pool(REPORTS, 50, 0, cost), sessions);
        });
        assert!(queries.0 < 1.25, "{sessions} sessions of {cost} ms: {queries:?}");
    }
}

proptest! {
    #![proptest_config(cases(12))]

    #[test]
    fn those_that_yield_keep_about_half_of_their_speed(
        short in (1..20usize, 0..20u64, 1..3u64),
        long in (1..16usize, 10..60u64),
        own_tasks in 0..2u32,
    ) {
        let [_, reports] = against_no_gate(1.0, |sim| {
            sim.own_tasks = own_tasks;
            sim.burst(pool(LOOKUPS, 50, short.1, short.2), short.0);
            sim.burst(pool(REPORTS, 50, 0, long.1), long.0);
        });
        prop_assert!(reports.1 > 0.48 && reports.0 < 2.2, "{reports:?}");
    }
}
