//! A short run of `cargo xtask abuse`.

use std::time::Duration;

use anyhow::Result;
use lab::abuse::{self, Fault};

#[test]
fn every_fault_and_no_violation() -> Result<()> {
    // However short, it has one round in each half.
    let report = abuse::run(1, Duration::ZERO, |_| {})?;
    assert!(report.violations.is_empty(), "{report:#?}");
    assert_eq!(Vec::from_iter(report.faults.into_keys()), Fault::ALL);
    assert!(report.acknowledged > 0 && report.refused > 0 && report.ended_by_restart > 0);
    assert!(report.statements_refused > 0);
    Ok(())
}
