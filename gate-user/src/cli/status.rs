//! `dbweir status`

use std::time::Duration;

use anyhow::{Result, bail};

use crate::{
    admission::{Mode, episodes::DiskUse},
    config::printable,
    daemon::control::Request,
    explain::{self, percent},
    health::ThrottleRow,
    snapshot::{
        ClassSnapshot, ConnectionsSnapshot, GateSnapshot, Override, Snapshot, StatementsSnapshot,
    },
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
    let snapshot: Snapshot = args.daemon.ask(&Request::Status)?;
    let text = if args.json {
        serde_json::to_string_pretty(&snapshot)?
    } else if snapshot.gates.is_empty() {
        "No gate is configured, so nothing is enforced.".into()
    } else {
        let gates = snapshot.gates.iter().map(|gate| {
            describe(gate) + &observed(gate) + &throttles(gate) + &overrides(gate, &snapshot)
        });
        let footer = format!("dbweir {}, running since {}", snapshot.version, snapshot.started_at);
        Vec::from_iter(gates.chain([footer])).join("\n\n")
    };
    super::print(&text)?;
    if let Some(gate) = snapshot.gates.iter().find(|gate| !gate.attached) {
        bail!("gate \"{}\" is not attached", gate.name);
    }
    Ok(())
}

fn row(label: &str, text: &str) -> String {
    format!("\n  {label:<13}{}", printable(text))
}

/// What enforcing would have done to each client.
fn observed(gate: &GateSnapshot) -> String {
    let Some(forecast) = gate.health.observed.as_ref().filter(|_| gate.mode == Mode::Observe)
    else {
        return String::new();
    };
    let span = explain::span(forecast.overload_seconds);
    let clients = forecast.clients.iter().map(|client| {
        let mut facts = vec![format!("{} of the statements' CPU time", percent(client.cpu_share))];
        facts.extend(
            (client.connections > 0).then(|| format!("{} new connections", client.connections)),
        );
        let fate = match (client.connections_at_risk, client.statements_at_risk) {
            (true, _) => "its new connections would have been refused first",
            (_, true) => "with refuse=statements, its statements would have been refused first",
            _ => "it would have been spared",
        };
        row("", &format!("{}: {}; {fate}", client.who, facts.join(", ")))
    });
    row("if enforcing", &format!("in {span} of overload:")) + &String::from_iter(clients)
}

fn throttles(gate: &GateSnapshot) -> String {
    let idle = if gate.mode == Mode::Observe { ", once the gate enforces" } else { "" };
    let describe = |ThrottleRow { target, limit, expires_at }: &ThrottleRow| {
        row("throttle", &format!("{target} {} until {expires_at}{idle}", explain::cap(*limit)))
    };
    gate.throttles.iter().map(describe).collect()
}

fn overrides(gate: &GateSnapshot, snapshot: &Snapshot) -> String {
    let describe = |Override { key, value, configured, .. }: &Override| {
        let text = format!("{key}={value} in place of {configured}, from `dbweir set`");
        row("override", &format!("{text}; it outlasts a restart, and a reload ends it"))
    };
    snapshot.overrides.iter().filter(|it| it.port == gate.port).map(describe).collect()
}

fn statements(statements: &StatementsSnapshot) -> Option<String> {
    let StatementsSnapshot { refused, throttled, cancelled, .. } = statements;
    match (&statements.unreadable, &statements.unrefusable) {
        (Some(why), _) => Some(format!("cannot be seen or refused, because {why}")),
        (_, Some(why)) => Some(format!("cannot be refused, because {why}")),
        _ if refused + throttled + cancelled == 0 => None,
        _ => Some(format!("{refused} refused, {throttled} throttled, {cancelled} cancelled")),
    }
}

fn server_connections(connections: &ConnectionsSnapshot) -> Option<String> {
    if let Some(why) = &connections.unknown {
        return Some(format!(
            "its limit on connections is unknown, because {why}; set max_connections"
        ));
    }
    let mut text = format!("{} of {} connections in use", connections.in_use?, connections.limit?);
    text.extend(connections.holders.iter().map(|(address, held)| format!(", {held} by {address}")));
    if connections.refused > 0 {
        text += &format!("; {} refused to keep the last for others", connections.refused);
    }
    Some(text)
}

fn describe(gate: &GateSnapshot) -> String {
    let headline = printable(&format!(
        "{} ({}, port {}): {}",
        gate.name, gate.protocol, gate.port, gate.summary
    ));
    if !gate.attached {
        return headline;
    }
    let fate = |parked, shed, would_wait, at_risk| match gate.mode {
        Mode::Enforce => format!("{parked} parked, {shed} shed"),
        Mode::Observe => format!("{would_wait} would have waited, {at_risk} at risk of refusal"),
    };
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
    let DiskUse { queue, depth, .. } = gate.health.disk;
    let disk = (queue >= 1.0)
        .then(|| ("disk", format!("{queue:.0} statements wait, {depth:.0} keep it busy")));
    let elastic = gate
        .elastic_share
        .map(|share| ("elastic", format!("may use {:.0}% of the CPUs", 100.0 * share)));
    let classes =
        gate.classes.iter().filter(|_| gate.classes.len() > 1 || gate.mode == Mode::Observe).map(
            |class| {
                let ClassSnapshot { name, priority, offered, .. } = class;
                let fate = fate(class.parked, class.shed, class.would_wait, class.at_risk);
                ("class", format!("{name}: priority {priority}, {offered} offered, {fate}"))
            },
        );
    let rows: String = rows
        .into_iter()
        .chain(disk)
        .chain(server_connections(&gate.connections).map(|text| ("server", text)))
        .chain(statements(&gate.statements).map(|text| ("statements", text)))
        .chain(gate.cannot_yield.iter().map(|why| ("yielding", format!("off, because {why}"))))
        .chain(elastic)
        .chain(classes)
        .map(|(label, text)| row(label, &text))
        .collect();
    headline + &rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroups_name_or_a_servers_error_does_not_steer_the_terminal() {
        let (summary, cannot_yield) = ("\x1b[2J".into(), Some("\x1b[2J".into()));
        let gate = GateSnapshot { attached: true, summary, cannot_yield, ..Default::default() };
        assert_eq!(describe(&gate).matches(" [2J").count(), 2);
        assert!(!describe(&gate).contains('\x1b'));
    }
}
