//! Requests on open connections: paced under congestion, and otherwise left alone.

use std::time::Duration;

use super::{laws::load, millis, sim::*};
use crate::admission::{Harm, Policy, Probing};

#[test]
fn a_busy_pool_waits_in_the_gate_and_keeps_the_cpus_full() {
    for cpus in [1.0, 64.0] {
        let (mut sim, job) = (Sim::new(cpus), Job::pooled(millis(20)));
        sim.burst(job, 32 * cpus as usize);
        sim.run(2.5);
        let steady = sim.run(3.0);
        assert!(steady.iter().all(|tick| tick.parking && tick.stretch < 3.0), "{cpus} CPUs");
        assert!(goodput(steady, job, cpus, Duration::MAX) > 0.95, "{cpus} CPUs");
    }
}

#[test]
fn a_pool_that_the_cpus_keep_up_with_is_never_parked() {
    let mut sim = Sim::new(4.0);
    sim.burst(Job { sleep: millis(30), ..Job::pooled(millis(1)) }, 100);
    assert!(sim.run(3.0)[5..].iter().all(|tick| !tick.parking));
}

#[test]
fn holders_that_mostly_wait_for_their_clients_get_a_wider_limit() {
    let (mut sim, job) = (Sim::new(4.0), Job { sleep: millis(8), ..Job::pooled(millis(4)) });
    sim.burst(job, 400);
    sim.run(2.0);
    assert!(goodput(sim.run(3.0), job, 4.0, Duration::MAX) > 0.85);
}

#[test]
fn short_requests_do_not_wait_behind_long_ones() {
    let mut sim = Sim::new(1.0);
    sim.burst(Job::pooled(millis(100)), 12);
    sim.run(3.0);
    sim.burst(Job { repeats: false, ..Job::pooled(millis(1)) }, 1);
    assert!(sim.run(0.1)[0].latencies.iter().any(|&latency| latency < millis(10)));
}

#[test]
fn rivals_do_not_starve_a_pool() {
    let (mut sim, job) = (Sim::new(1.0), Job::pooled(millis(10)));
    sim.rivals = 12;
    sim.burst(job, 64);
    sim.run(2.0);
    assert!(goodput(sim.run(3.0), job, 1.0, Duration::MAX) > 0.45);
}

#[test]
fn the_breaker_opens_when_holders_sleep_and_tries_again_later() {
    let mut sim = Sim::with(Policy { has_priorities: true, ..Policy::default() }, 1.0, 1);
    sim.rivals = 3;
    sim.burst(Job { sleep: millis(40), ..Job::pooled(Duration::from_micros(500)) }, 64);
    let ticks = sim.run(20.0);
    assert_eq!(ticks[..20].iter().find_map(|tick| tick.breaker), Some(Harm::HoldersIdle));
    let retries = ticks.windows(2).filter(|pair| !pair[0].parking && pair[1].parking).count();
    assert_eq!(retries, 3);
    assert!(ticks.iter().filter(|tick| tick.parking).count() < 25);
}

#[test]
fn very_short_requests_are_paced_only_for_the_sake_of_priorities() {
    for has_priorities in [false, true] {
        let mut sim = Sim::with(Policy { has_priorities, ..Policy::default() }, 1.0, 1);
        sim.burst(Job::pooled(Duration::from_micros(500)), 64);
        sim.run(2.0);
        assert_eq!(sim.waiters > 0, has_priorities);
    }
}

#[test]
fn the_tls_probe_rests_while_it_is_costly_and_nothing_waits() {
    let share_on = |stretch, replies, needed| {
        let mut probing = Probing::default();
        (0..1000).filter(|_| probing.update(&load(1.0, 1.0, stretch), replies, needed)).count()
            as f64
            / 1000.0
    };
    assert_eq!(share_on(8.0, 100, false), 1.0);
    assert_eq!(share_on(8.0, 1000, true), 1.0);
    assert!(share_on(1.0, 1000, false) < 0.01);
    assert!((0.05..0.1).contains(&share_on(8.0, 1000, false)), "it is tried now and then");
}
