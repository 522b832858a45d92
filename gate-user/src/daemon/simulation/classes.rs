//! Who waits and who is shed, among unequal clients.

use std::time::Duration;

use super::sim::*;
use crate::admission::Wait;

/// How many of a client's connections were answered, and how many refused.
fn fate(ticks: &[Tick], client: u64) -> (usize, usize) {
    let count = |clients: fn(&Tick) -> &Vec<u64>| {
        ticks.iter().flat_map(clients).filter(|&&id| id == client).count()
    };
    (count(|tick| &tick.answered), count(|tick| &tick.refused))
}

fn connection(client: u64, priority: i64) -> Job {
    Job::connection(millis(20)).from(client, priority, Wait::Bounded)
}

#[test]
fn the_least_important_is_shed_first_and_the_most_important_not_at_all() {
    for cpus in [1.0, 16.0] {
        let mut sim = Sim::new(cpus).impatient();
        sim.mix(
            &[(connection(1, 0), 0.7), (connection(2, 50), 1.3), (connection(3, 100), 3.0)],
            8.0,
        );
        assert_eq!(fate(&sim.ticks, 1).1, 0, "{cpus} CPUs");
        let steady = &sim.ticks[30..];
        let [middle, least] = [2, 3].map(|client| fate(steady, client));
        assert!(middle.0 > 10 * least.0 && middle.1 > 0, "{middle:?} {least:?}");
        assert!(goodput(steady, connection(0, 0), cpus, millis(500)) > 0.9, "{cpus} CPUs");
    }
}

#[test]
fn an_important_class_that_overloads_by_itself_is_shed_too() {
    let mut sim = Sim::new(1.0).impatient();
    sim.mix(&[(connection(1, 0), 3.0), (connection(2, 100), 1.0)], 6.0);
    assert!(goodput(&sim.ticks[30..], connection(0, 0), 1.0, millis(500)) > 0.9);
}

#[test]
fn a_quiet_host_keeps_its_answers_and_its_bursts_beside_a_storm() {
    let (mut sim, streams) = (Sim::new(1.0), [(connection(1, 50), 10.0), (connection(2, 50), 0.2)]);
    for _ in 0..3 {
        sim.mix(&streams, 3.0);
        sim.burst(connection(2, 50), 9);
    }
    sim.mix(&streams, 1.0);
    let (answered, refused) = fate(&sim.ticks, 2);
    assert!(answered > 100 && refused == 0, "{answered} {refused}");
}

#[test]
fn hosts_that_all_storm_share_evenly_however_many_they_are() {
    for hosts in [3, 500] {
        let streams: Vec<_> =
            (0..hosts).map(|host| (connection(host, 50), 6.0 / hosts as f64)).collect();
        let mut sim = Sim::new(1.0).impatient();
        sim.mix(&streams, 3.0);
        let steady = sim.mix(&streams, 5.0);
        assert!(goodput(steady, connection(0, 0), 1.0, millis(500)) > 0.9, "{hosts} hosts");
        let answers = [0, 1, 2].map(|host| fate(steady, host).0);
        assert!(hosts > 3 || answers.iter().all(|&count| count > 40), "{answers:?}");
    }
}

#[test]
fn the_patient_are_never_shed_and_the_impatient_at_once() {
    let mut sim = Sim::with(fixed(1), 1.0, 1);
    sim.burst(connection(1, 0), 400);
    sim.run(0.1);
    sim.burst(connection(2, 100).from(2, 100, Wait::Patient), 3);
    sim.burst(connection(3, 0).from(3, 0, Wait::Nowait), 1);
    sim.run(0.1);
    assert_eq!((fate(&sim.ticks, 3), &sim.ticks[1].refusals[..]), ((0, 1), &[STEP][..]));
    sim.run(10.2);
    assert_eq!(fate(&sim.ticks, 2), (3, 0));
}

#[test]
fn important_requests_go_first_and_the_rest_are_not_starved() {
    let (mut sim, request) = (Sim::with(fixed(2), 1.0, 1), Job::pooled(millis(5)));
    sim.burst(request.from(1, 50, Wait::Bounded), 16);
    sim.burst(request.from(2, 100, Wait::Bounded), 1);
    sim.burst(request.from(3, 0, Wait::Bounded), 1);
    sim.run(12.0);
    let ticks = sim.run(7.0);
    assert!(p99(&latencies(ticks, 3)) < millis(25));
    assert!(latencies(ticks, 2).iter().map(Duration::as_secs).eq([3, 3]));
}
