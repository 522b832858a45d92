//! The automatic limit against the best fixed one.

use std::{ops::Range, time::Duration};

use anyhow::Result;
use lab::pgbench::{self, Script};

use super::{
    Bench, Case, SCALE, WARM_UP,
    front::Front,
    pools,
    row::{Row, Target},
    workload::Workload,
};
use crate::storm::{self, Storm};

const LIMITS: [u32; 5] = [1, 2, 4, 16, 64];

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("limit-storm", storm),
        Case::new("limit-tpcb-64", |bench| on_tables(bench, Script::Builtin("tpcb-like"))),
        Case::new("limit-select-64", |bench| {
            on_tables(bench, Script::Custom(pools::point_select()))
        }),
        Case::new("limit-20ms-pool", |bench| {
            let query = bench.lab.cpu_query(Duration::from_millis(20));
            slow_pool(bench, format!("{query};"), 16)
        }),
        // It takes five connections at once to keep the CPU busy.
        Case::new("limit-sleepers", |bench| {
            let query = bench.lab.cpu_query(Duration::from_millis(5));
            slow_pool(bench, format!("SELECT pg_sleep(0.02);\n{query};"), 32)
        }),
    ]
}

fn storm(bench: &mut Bench) -> Result<Vec<Row>> {
    let capacity = storm::USUAL.capacity(&bench.lab)?;
    let storm = |window| Workload::Storm { storm: storm::USUAL, capacity, window };
    measure(bench, Storm::RECOGNISED, storm)
}

fn on_tables(bench: &mut Bench, script: Script) -> Result<Vec<Row>> {
    pgbench::initialize(&bench.lab, SCALE)?;
    let pool = |window| Workload::Pool { script: script.clone(), connections: 64, window };
    measure(bench, WARM_UP, pool)
}

/// Slow queries end in waves, so a run is only measured fairly from its very start.
fn slow_pool(bench: &mut Bench, script: String, connections: usize) -> Result<Vec<Row>> {
    let pool =
        |window| Workload::Pool { script: Script::Custom(script.clone()), connections, window };
    measure(bench, Duration::ZERO, pool)
}

fn measure(
    bench: &mut Bench,
    warm_up: Duration,
    workload: impl Fn(Range<Duration>) -> Workload,
) -> Result<Vec<Row>> {
    let glimpse = warm_up..(warm_up + Duration::from_secs(1)).max(Duration::from_secs(2));
    let fixed = bench.best_of(&LIMITS.map(Front::FixedLimit), &workload(glimpse), 2)?;
    let workload = workload(bench.window(warm_up, 2000));
    let [fixed, automatic] = bench.score_in_turns([fixed, Front::Gate], &workload, 4)?;
    Ok(vec![
        automatic.rate_against(&fixed, Target::AtLeast(0.95)),
        automatic.p99_against(&fixed, Target::None),
    ])
}
