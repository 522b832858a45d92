//! Single laws. The whole gate is tested in `daemon::simulation`.

mod breaker;
mod elastic;
mod laws;
mod trial;

use std::time::Duration;

use super::{Load, TICK};

const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn load(cpus: f64, usage: f64, stretch: f64) -> Load {
    let ran = TICK.mul_f64(cpus * usage);
    Load { waited: ran.mul_f64(stretch - 1.0), ran, ..Load::idle(cpus) }
}

/// Seeded, so that a failure is the same on every run.
pub fn cases(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

pub fn chart(name: &str, values: Vec<f64>) -> String {
    let chart =
        rasciigraph::plot(values, rasciigraph::Config::default().with_height(5).with_offset(10));
    format!("{name}\n{}\n", chart.lines().map(str::trim_end).collect::<Vec<_>>().join("\n"))
}
