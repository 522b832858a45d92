//! Runs the lab's soak, and prints what came of it.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use humantime::format_duration;
use lab::{
    abuse::{self, Growth, Report},
    footprint::megabytes,
};

use crate::table::{self, figure};

const PROGRESS_EVERY: Duration = Duration::from_secs(60);
const MAX_VIOLATIONS_SHOWN: usize = 20;

#[derive(Args)]
pub struct Options {
    /// Decides the faults, their order and the transactions [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// How long to go on; the round of faults that is under way is finished
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub fn run(options: &Options) -> Result<()> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let duration = format_duration(options.duration);
    println!("Abusing a gated, throw-away PostgreSQL for {duration}, with seed {seed}.");
    let mut due = PROGRESS_EVERY;
    let report = abuse::run(seed, options.duration, |report| {
        if report.elapsed >= due {
            due = report.elapsed + PROGRESS_EVERY;
            let Report { acknowledged, refused, .. } = report;
            let (elapsed, faults) = (elapsed(report), faults(report));
            println!("{elapsed}: {faults} faults, {acknowledged} transfers, {refused} refusals");
        }
    })?;
    print(&report);
    for violation in report.violations.iter().take(MAX_VIOLATIONS_SHOWN) {
        println!("{violation}");
    }
    ensure!(report.violations.is_empty(), "the soak failed, with seed {seed}");
    println!("Nothing was lost, doubled, altered, broken or leaked, with seed {seed}.");
    Ok(())
}

fn elapsed(report: &Report) -> String {
    format_duration(Duration::from_secs(report.elapsed.as_secs())).to_string()
}

fn faults(report: &Report) -> usize {
    report.faults.values().sum()
}

fn print(report: &Report) {
    let mut table = table::new(&["", &format!("in {}", elapsed(report))], 1);
    table.add_row(["faults".into(), faults(report).to_string()]);
    for (fault, count) in &report.faults {
        table.add_row([format!("  {}", fault.description()), count.to_string()]);
    }
    let counts = [
        ("faults that struck with somebody parked", report.faults_with_waiters),
        ("transfers acknowledged", report.acknowledged),
        ("transfers not acknowledged", report.unacknowledged),
        ("logins", report.logins),
        ("logins refused", report.refused),
        ("statements refused", report.statements_refused),
        ("logins cut short by a fault", report.logins_cut_short),
        ("connections ended by the database's restart", report.ended_by_restart),
        ("faults while statements yielded", report.faults_with_yielders),
        ("requests parked", report.parked_requests),
        ("new connections parked", report.parked_connections),
        ("new connections shed", report.shed),
        ("times that the gate failed open", report.fail_open),
        ("quiet points with no holder and no waiter", report.quiet_points),
        ("violations", report.violations.len()),
    ];
    table.add_rows(counts.map(|(what, count)| [what.into(), count.to_string()]));
    let mut growth = |what: &str, Growth { early, late }, shown: fn(u64) -> String| {
        let figures = format!("{}, {}", shown(early), shown(late));
        table.add_row([format!("the last daemon's {what}, early and late"), figures]);
    };
    growth("MB", report.aging.memory, |bytes| figure(megabytes(bytes)));
    growth("descriptors", report.aging.descriptors, |count| count.to_string());
    println!("\n{}\n", table.trim_fmt());
}
