//! What the daemon itself costs: as connections grow, and at rest.

use std::thread;

use anyhow::{Result, ensure};
use lab::{
    crowd::Crowd,
    footprint::{MAX_MEMORY, megabytes},
    gate::GateOptions,
};

use super::{
    Bench, Case, WARM_UP,
    row::{Row, Target},
};
use crate::table::millis;

const SIZES: [usize; 3] = [1000, 10_000, 100_000];

/// Ten times the connections. Times get a quarter more, for noise.
const GROWTH: f64 = 10.0;
const GROWTH_OF_TIME: f64 = 1.25 * GROWTH;

pub fn cases() -> Vec<Case> {
    vec![Case::new("footprint", footprint), Case::new("rest", rest)]
}

/// The rows of one figure: at each size, and its growth from the second size to the third.
fn rows(what: &'static str, [few, some, many]: [f64; 3], target: Target, growth: f64) -> [Row; 4] {
    [
        Row::absolute(what, [few], Target::None),
        Row::absolute("  at 10,000", [some], target),
        Row::absolute("  at 100,000", [many], Target::None),
        Row::absolute("  growth from 10,000", [many / some], Target::AtMost(growth)),
    ]
}

fn footprint(bench: &mut Bench) -> Result<Vec<Row>> {
    let mut crowd = Crowd::start(&bench.lab)?;
    crowd.gate.quiet = true;
    let (cpu_to_start, mut took) = (crowd.gate.cpu_time()?, 0.0);
    let [mut memory, mut cpu, mut wall] = [[0.0; SIZES.len()]; 3];
    for (step, size) in SIZES.into_iter().enumerate() {
        took += millis(crowd.grow_to(size)?);
        wall[step] = took;
        cpu[step] = millis(crowd.gate.cpu_time()? - cpu_to_start);
        memory[step] = megabytes(crowd.gate.footprint()?.memory(size));
        let offered = crowd.gate.wait_until_idle()?.offered;
        ensure!(offered >= size, "the gate saw only {offered} of {size} connections");
    }
    let rows = [
        rows(
            "memory with maps, MB, at 1,000",
            memory,
            Target::AtMost(megabytes(MAX_MEMORY)),
            GROWTH,
        ),
        rows("the daemon's CPU, ms, at 1,000", cpu, Target::None, GROWTH_OF_TIME),
        rows("to connect and ask, ms, at 1,000", wall, Target::None, GROWTH_OF_TIME),
    ];
    Ok(rows.into_iter().flatten().collect())
}

fn rest(bench: &mut Bench) -> Result<Vec<Row>> {
    let gate = bench.lab.gate_with(&GateOptions { quiet: true, ..GateOptions::default() })?;
    thread::sleep(WARM_UP);
    let percent = |_| gate.percent_of_a_core(bench.span(3));
    let rounds = (0..bench.rounds(3)).map(percent).collect::<Result<Vec<_>>>()?;
    Ok(vec![Row::absolute("the daemon's CPU, % of a core", rounds, Target::AtMost(0.2))])
}
