//! Measures this machine, so that a query can be made to cost a given CPU time.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::Lab;

/// How many rows of [`count_rows`] the database gets through in a second.
pub fn rows_per_second(lab: &Lab) -> Result<f64> {
    const ROWS: u64 = 300_000;
    static KNOWN: OnceLock<f64> = OnceLock::new();
    if let Some(&known) = KNOWN.get() {
        return Ok(known);
    }
    let mut session = lab.connect()?;
    let measured = units_per_second(ROWS, 12, || session.query(&count_rows(ROWS)).map(drop))?;
    Ok(*KNOWN.get_or_init(|| measured))
}

/// How fast `work` gets through its `units`, at the best of some `tries`.
pub fn units_per_second(
    units: u64,
    tries: u32,
    mut work: impl FnMut() -> Result<()>,
) -> Result<f64> {
    // Noise only ever adds time, so the fastest run is nearest to the CPU time.
    let mut fastest = Duration::MAX;
    for _ in 0..tries {
        let start = Instant::now();
        work()?;
        fastest = fastest.min(start.elapsed());
    }
    Ok(units as f64 / fastest.as_secs_f64())
}

/// In a select list the series is streamed, so this uses CPU and neither memory nor disk.
pub fn count_rows(rows: u64) -> String {
    format!("SELECT count(*) FROM (SELECT generate_series(1, {rows})) AS series")
}
