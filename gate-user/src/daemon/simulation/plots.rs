//! The controllers over time, for a reviewer to read. Each column is one tick of 100 ms.
//!
//! After a change on purpose, run the tests with `INSTA_UPDATE=always` and read the difference.

use super::sim::*;
use crate::admission::tests::chart;

fn plot(ticks: &[Tick]) -> String {
    type Series = (&'static str, fn(&Tick) -> f64);
    let series: [Series; 6] = [
        ("offered", |tick| tick.offered as f64),
        ("answered", |tick| tick.latencies.len() as f64),
        ("shed", |tick| tick.refusals.len() as f64),
        ("waiters", |tick| tick.waiters as f64),
        ("stretch", |tick| tick.stretch),
        ("limit", |tick| tick.limit.into()),
    ];
    series.map(|(name, value)| chart(name, ticks.iter().map(value).collect())).join("\n")
}

fn storm(cpus: f64) -> String {
    let (mut sim, job) = (Sim::new(cpus).impatient(), Job::connection(millis(20)));
    for (times, seconds) in [(0.5, 1.0), (3.0, 4.0), (0.5, 3.0)] {
        sim.offer(job, times, seconds);
    }
    plot(&sim.ticks)
}

#[test]
fn a_storm_on_one_cpu() {
    insta::assert_snapshot!(storm(1.0));
}

#[test]
fn a_storm_on_64_cpus() {
    insta::assert_snapshot!(storm(64.0));
}

#[test]
fn a_storm_whose_clients_pause() {
    let mut sim = Sim::new(1.0).impatient();
    sim.offer(Job { think: millis(600), ..Job::connection(millis(20)) }, 3.0, 14.0);
    insta::assert_snapshot!(plot(&sim.ticks));
}
