//! Storms that the refuser alone could not keep up with, on one CPU and on many.

use gate_common::origin::ClientId;

use super::sim::*;
use crate::admission::{TICK, Wait};

fn from_address(host: u8, priority: i64, cost: u64) -> Job {
    Job::connection(millis(cost)).from(ClientId::of_address([host; 16]).0, priority, Wait::Bounded)
}

#[test]
fn a_storm_has_the_same_goodput_on_any_cpus_and_the_daemon_stays_under_one() {
    for (cpus, times, hosts) in
        [(1.0, 100.0, 1), (1.0, 100.0, 200), (128.0, 10.0, 1), (128.0, 10.0, 200)]
    {
        let job = |host| from_address(host, 50, 20);
        let streams = Vec::from_iter((0..hosts).map(|it| (job(it), times / f64::from(hosts))));
        let mut sim = Sim::new(cpus).impatient();
        sim.mix(&streams, 2.0);
        let steady = sim.mix(&streams, 2.0);
        let goodput = goodput(steady, job(0), cpus, millis(500));
        let daemon = steady.iter().map(|it| it.daemon.div_duration_f64(TICK)).fold(0.0, f64::max);
        assert!(goodput > 0.88 && daemon < 1.0, "{cpus} CPUs, {hosts} hosts: {goodput}, {daemon}");
        assert_eq!(sim.failed_open(), 0, "{cpus} CPUs, {hosts} hosts");
    }
}

#[test]
fn only_the_surplus_is_rejected_and_only_while_the_storm_lasts() {
    let [first, quiet, storm, last] = [(1, 0), (2, 50), (3, 50), (4, 100)]
        .map(|(host, priority)| from_address(host, priority, 20));
    let streams = [(first, 0.3), (quiet, 0.1), (storm, 100.0), (last, 1.0)];
    let mut sim = Sim::new(1.0).impatient();
    sim.mix(&streams, 2.0);
    let steady = sim.mix(&streams, 6.0);
    let answers = |job: Job| latencies(steady, job.valve.client.0).len();
    assert!(answers(storm) > 100 && answers(last) < 5, "{} {}", answers(storm), answers(last));
    let is_spared = |job: Job| steady.iter().all(|it| !it.refused.contains(&job.valve.client.0));
    assert!(is_spared(first) && is_spared(quiet) && !sim.gate.plan().rejects.is_empty());

    sim.offer(storm, 0.5, 0.2);
    assert_eq!(sim.gate.plan().rejects, []);
}

#[test]
fn a_storm_within_the_budget_is_all_told_why() {
    let mut sim = Sim::new(1.0).impatient();
    let ticks = sim.offer(from_address(1, 50, 20), 10.0, 10.0);
    assert!(shed(ticks) > 0 && ticks.iter().flat_map(|it| &it.refusals).all(|it| !it.is_zero()));
}

/// Among so many hosts, some have the same place in the table of rejects.
#[test]
fn a_storm_from_many_hosts_goes_the_same_way_each_time() {
    let streams = Vec::from_iter((0..200).map(|host| (from_address(host, 50, 20), 0.5)));
    let [one, other] = [(); 2].map(|()| {
        let mut sim = Sim::new(1.0).impatient();
        sim.mix(&streams, 2.0);
        sim.gate.plan().rejects.clone()
    });
    assert!(!one.is_empty() && one == other);
}
