//! Requests on open connections: parked under a fixed limit or in an elastic class, and otherwise
//! left alone.

use std::time::Duration;

use super::sim::*;
use crate::admission::Policy;

#[test]
fn no_statement_is_parked_however_busy_its_pool() {
    for (cpus, cost) in [(1.0, 1), (1.0, 100), (64.0, 20)] {
        let mut sim = Sim::new(cpus);
        sim.burst(Job::pooled(millis(cost)), 32 * cpus as usize);
        sim.run(4.0);
        assert!(sim.run(2.0).iter().all(|tick| tick.waiters == 0), "{cpus} CPUs, {cost} ms");
    }
}

#[test]
fn a_convoys_low_limit_does_not_hold_up_new_connections() {
    let (mut sim, at_rest) = (Sim::new(1.0), Sim::new(1.0).gate.plan().limit);
    sim.tamper = |seen| seen.blocked = 50;
    sim.burst(Job::pooled(millis(1)), 8);
    let widths = (0..200).map(|_| {
        sim.run(0.1);
        sim.gate.plan().widths
    });
    let in_convoy = Vec::from_iter(widths.filter(|&[_, requests, _]| requests < at_rest));
    assert!(!in_convoy.is_empty(), "parking was never tried");
    assert!(in_convoy.iter().all(|&[newcomers, ..]| newcomers == at_rest), "{in_convoy:?}");
}

#[test]
fn a_fixed_limit_holds_for_statements_that_sleep() {
    for sleep in [5, 200] {
        let (mut sim, job) =
            (Sim::with(fixed(4), 8.0, 1), Job { sleep: millis(sleep), ..Job::pooled(millis(1)) });
        sim.burst(job, 40);
        sim.run(10.0);
        assert!(sim.run(5.0).iter().all(|tick| tick.waiters >= 36), "{sleep} ms");
    }
}

#[test]
fn a_fixed_limit_leaves_no_trace_in_the_automatic_one() {
    let (mut sim, at_rest) = (Sim::with(fixed(2), 1.0, 1), Sim::new(1.0).gate.plan().limit);
    sim.burst(Job::pooled(millis(5)), 32);
    sim.run(2.0);
    assert_eq!(sim.gate.set_policy(Policy::default(), sim.now).limit, at_rest);
}

#[test]
fn elastic_requests_get_their_share_however_many_and_long() {
    for (connections, cost) in [(1, 50), (4, 50), (1, 200), (8, 1)] {
        let (mut sim, job) = (Sim::new(1.0), Job { class: ELASTIC, ..Job::pooled(millis(cost)) });
        sim.burst(job, connections);
        let share = goodput(sim.run(20.0), job, 1.0, Duration::MAX);
        assert!((0.085..=0.115).contains(&share), "{connections} of {cost} ms got {share}");
    }
}
