//! Who waits: classes, valves and elastic work.

mod elastic;
mod matching;
mod valves;
mod waiting;

use anyhow::{Context, Result};
use lab::{
    Lab,
    client::{RunningLoad, Summary},
    gate::Gate,
    hosts::Guest,
    process::Run,
};

use crate::support::{burst, fatal_refusal};

/// How many clients a guest sends at once.
const FEW: usize = 8;

fn few_clients(lab: &mut Lab, guest: &mut Guest) -> RunningLoad {
    lab.as_guest(guest, |lab| burst(lab, FEW, "SELECT 1".into()))
}

/// One visit by a program, which unlike the lab's own clients is in its guest's cgroup.
fn psql(lab: &Lab) -> Result<()> {
    lab.tool("psql").args(["--no-psqlrc", "--command=SELECT 1"]).run().map(drop)
}

#[track_caller]
fn assert_some_refused(clients: &Summary) {
    assert_eq!(clients.errors, [].into());
    assert_eq!(Vec::from_iter(clients.refusals.keys()), [&fatal_refusal()]);
}

fn class_metric(gate: &Gate, metric: &str, class: &str) -> Result<usize> {
    let (metrics, label) = (gate.metrics()?, format!("class=\"{class}\""));
    let series = metrics.series(metric).filter(|(labels, _)| labels.contains(&label));
    let sum = series.map(|(_, value)| value as usize).reduce(|sum, value| sum + value);
    sum.with_context(|| format!("no {metric} has {label}"))
}
