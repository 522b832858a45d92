//! The controllers over time, for a reviewer to read. Each column is one tick of 100 ms.
//!
//! After a change on purpose, run the tests with `INSTA_UPDATE=always` and read the difference.

use super::{millis, sim::*};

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

pub fn chart(name: &str, values: Vec<f64>) -> String {
    let chart =
        rasciigraph::plot(values, rasciigraph::Config::default().with_height(5).with_offset(10));
    format!("{name}\n{}\n", chart.lines().map(str::trim_end).collect::<Vec<_>>().join("\n"))
}

fn storm(cpus: f64) -> String {
    let (mut sim, job) = (Sim::new(cpus), Job::connection(millis(20)));
    for (times, seconds) in [(0.5, 1.0), (10.0, 4.0), (0.5, 3.0)] {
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
fn a_busy_pool_gets_a_noisy_neighbour() {
    let mut sim = Sim::new(4.0);
    sim.burst(Job::pooled(millis(10)), 128);
    for neighbours in [0, 16, 0] {
        sim.neighbours = neighbours;
        sim.run(2.5);
    }
    insta::assert_snapshot!(plot(&sim.ticks));
}
