//! One log line per gate and second, and only while the gate does something.

use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};
use tracing::{info, warn};

use super::Gates;
use crate::snapshot::GateSnapshot;

pub async fn log(gates: Gates) {
    let mut ticks = interval(Duration::from_secs(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last = gates.snapshot();
    loop {
        ticks.tick().await;
        let next = gates.snapshot();
        last.gates.iter().zip(&next.gates).for_each(|(before, now)| log_change(before, now));
        last = next;
    }
}

fn log_change(before: &GateSnapshot, now: &GateSnapshot) {
    let gate = now.name.as_str();
    match &now.breaker {
        unchanged if *unchanged == before.breaker => {}
        Some(harm) => warn!(gate, "breaker open, parking is paused: {harm}"),
        None => info!(gate, "breaker closed, parking may resume"),
    }
    let grown = |counter: fn(&GateSnapshot) -> u64| counter(now) - counter(before);
    let (parked_connections, parked_requests) =
        (grown(|g| g.parked_connections), grown(|g| g.parked_requests));
    let (shed, fail_open) = (grown(|g| g.shed), grown(|g| g.fail_open));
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
