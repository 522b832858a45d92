//! `dbweir status`

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Result, bail};

use crate::{
    daemon::control,
    snapshot::{ClassSnapshot, GateSnapshot},
};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: super::Daemon,
}

pub fn run(args: &Args) -> Result<()> {
    let snapshot = control::status(&args.daemon.control_socket)?;
    let text = if args.json {
        serde_json::to_string_pretty(&snapshot)?
    } else {
        snapshot.gates.iter().map(describe).collect::<Vec<_>>().join("\n\n")
    };
    writeln!(io::stdout(), "{text}")?;
    if let Some(gate) = snapshot.gates.iter().find(|gate| !gate.attached) {
        bail!("gate \"{}\" is not attached", gate.name);
    }
    Ok(())
}

fn describe(gate: &GateSnapshot) -> String {
    let time = |seconds| format!("{:.1?}", Duration::from_secs_f64(seconds));
    let reasons = gate.fail_open_by_reason.iter().filter(|(_, count)| **count > 0);
    let reasons: Vec<_> = reasons.map(|(reason, count)| format!("{count} {reason}")).collect();
    let unreadable = gate.unreadable_reason.as_ref().map_or(String::new(), |reason| {
        format!(", {:.0}% unreadable and never parked: {reason}", 100.0 * gate.unreadable_share)
    });
    let rows = [
        (
            "slots",
            format!("limit {}, {} holding, {} waiting", gate.limit, gate.holders, gate.waiters),
        ),
        (
            "connections",
            format!(
                "{} offered, {} parked, {} shed",
                gate.offered, gate.parked_connections, gate.shed
            ),
        ),
        (
            "requests",
            format!("{} seen, {} parked{unreadable}", gate.requests, gate.parked_requests),
        ),
        (
            "holds",
            format!(
                "p95 {}, longest {}, {} lapsed",
                time(gate.hold.p95_seconds),
                time(gate.hold.longest_seconds),
                gate.lapses
            ),
        ),
        (
            "CPUs",
            format!(
                "{:.0}% of {} in use, stretch {:.1}",
                100.0 * gate.cpu_usage,
                gate.cpus,
                gate.stretch
            ),
        ),
        ("failed open", if reasons.is_empty() { "never".into() } else { reasons.join(", ") }),
    ];
    let elastic = gate
        .elastic_share
        .map(|share| ("elastic", format!("may use {:.0}% of the CPUs", 100.0 * share)));
    let classes = gate.classes.iter().filter(|_| gate.classes.len() > 1).map(|class| {
        let ClassSnapshot { name, priority, offered, parked, shed, .. } = class;
        (
            "class",
            format!("{name}: priority {priority}, {offered} offered, {parked} parked, {shed} shed"),
        )
    });
    let rows: String = rows
        .into_iter()
        .chain(elastic)
        .chain(classes)
        .map(|(label, text)| format!("\n  {label:<13}{text}"))
        .collect();
    format!("{} ({}, port {}): {}{rows}", gate.name, gate.protocol, gate.port, gate.summary)
}
