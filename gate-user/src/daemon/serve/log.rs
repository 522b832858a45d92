//! One log line per gate and second, and only while the gate does something.

use tracing::{info, warn};

use crate::snapshot::{GateSnapshot, Snapshot};

pub fn changes(before: &Snapshot, now: &Snapshot) {
    for gate in &now.gates {
        if let Some(before) = before.gates.iter().find(|before| before.port == gate.port) {
            log_change(before, gate);
        }
    }
}

fn log_change(before: &GateSnapshot, now: &GateSnapshot) {
    let gate = now.name.as_str();
    match &now.breaker {
        unchanged if *unchanged == before.breaker => {}
        Some(harm) => warn!(gate, "breaker open, parking is paused: {harm}"),
        None => info!(gate, "breaker closed, parking may resume"),
    }
    let grown = |count: fn(&GateSnapshot) -> u64| now.grown_since(before, count);
    let (parked_connections, parked_requests) =
        (grown(|g| g.parked_connections), grown(|g| g.parked_requests));
    let (shed, fail_open) = (grown(|g| g.shed), grown(|g| g.fail_open));
    if grown(|g| g.would_wait) > 0 {
        info!(
            gate,
            offered = grown(|g| g.offered),
            would_wait = grown(|g| g.would_wait),
            at_risk = grown(|g| g.at_risk),
            "observing"
        );
    }
    if parked_connections + parked_requests + shed + fail_open > 0 {
        info!(
            gate,
            offered = grown(|g| g.offered),
            parked_connections,
            shed,
            requests = grown(|g| g.requests),
            parked_requests,
            lapses = grown(|g| g.lapses),
            fail_open,
            limit = now.limit,
            holders = now.holders,
            waiters = now.waiters,
            cpu = format_args!("{:.0}%", 100.0 * now.cpu_usage),
            stretch = format_args!("{:.1}", now.stretch),
        );
    }
}
