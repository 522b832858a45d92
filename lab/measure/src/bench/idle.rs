//! What the gate costs point selects, while it has nothing to do.

use std::{
    ops::Range,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use lab::{
    gate::GateOptions,
    pgbench::{self, Script},
};

use super::{
    Bench, Case, SCALE, WARM_UP, pools,
    row::{Row, Target},
};

pub fn cases() -> Vec<Case> {
    vec![Case::new("idle-client", |bench| measure(bench, 1, ""))]
}

/// To see a hundredth through the machine's drift takes very many turns, each over in a moment. So
/// the clients run on, while the gate comes and goes.
pub fn measure(bench: &mut Bench, clients: usize, settings: &str) -> Result<Vec<Row>> {
    pgbench::initialize(&bench.lab, SCALE)?;
    let (lab, span, start) = (&bench.lab, bench.span(60), Instant::now());
    let (script, options) = (
        Script::Custom(pools::point_select()),
        GateOptions { settings: settings.into(), ..bench.gate_options() },
    );
    let client = pgbench::start(lab, &script, clients, span + 3 * WARM_UP)?;
    thread::sleep(WARM_UP);
    let mut turns = Vec::new();
    while start.elapsed() < span {
        let without = glimpse();
        let gate = lab.gate_with(&options)?;
        turns.push((without, glimpse()));
        ensure!(gate.status()?.requests > 0, "the gate did not see the client");
    }
    let log = client.finish()?;
    let rates =
        turns.iter().map(|(without, with)| Ok((log.rate_within(without)?, log.rate_within(with)?)));
    let rates = rates.collect::<Result<Vec<_>>>()?;
    Ok(vec![Row::ratio("answers/s against no gate", rates, Target::AtLeast(0.99))])
}

/// It begins once the daemon's start or end is over, and holds one of the daemon's ticks.
fn glimpse() -> Range<SystemTime> {
    thread::sleep(Duration::from_millis(60));
    let start = SystemTime::now();
    thread::sleep(Duration::from_millis(100));
    start..SystemTime::now()
}
