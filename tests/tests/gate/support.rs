//! The loads that several topics use.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load, Pool, RunningLoad, Summary},
    gate::{Gate, GateOptions},
    wait::HANG,
};

pub const REFUSAL: &str = "dbweir: the server is overloaded, try again later";

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn gate_with_one_slot(lab: &Lab) -> Result<Gate> {
    lab.gate_with(&GateOptions { limit: Some(1), ..GateOptions::default() })
}

/// Clients that connect all at once, and never give up.
pub fn burst(lab: &Lab, clients: usize, query: String) -> RunningLoad {
    Load::patient(Arrivals::Burst(clients), query).start(&lab.clients, lab.target())
}

/// About ten times the capacity, from clients that never give up. Returns once the gate sheds.
pub fn storm(lab: &Lab, gate: &Gate) -> Result<RunningLoad> {
    let before = gate.status()?.shed;
    let load = Load::patient(Arrivals::steady(400.0, HANG), lab.cpu_query(ms(20)));
    let storm = load.start(&lab.clients, lab.target());
    gate.wait_until("the gate sheds", |status| status.overloaded && status.shed >= before + 100)?;
    Ok(storm)
}

/// Storms the gate, and checks that every client was answered or told why not.
pub fn weather_a_storm(lab: &Lab, gate: &Gate) -> Result<Summary> {
    let clients = storm(lab, gate)?.stop()?.total();
    assert_eq!(clients.errors, [].into());
    assert_eq!(Vec::from_iter(clients.refusals.keys()), [&format!("FATAL 53300: {REFUSAL}")]);
    assert!(clients.answered > 0);
    Ok(clients)
}

#[track_caller]
pub fn assert_all_answered(clients: &Summary) {
    assert_eq!(clients.refusals, [].into());
    assert_eq!(clients.errors, [].into());
    assert!(clients.offered > 0);
    assert_eq!(clients.answered, clients.offered);
}

/// Enough busy connections to congest the CPU. Returns once the gate parks their requests.
pub fn busy_pool(lab: &Lab, gate: &Gate) -> Result<Pool> {
    let pool = Pool::looping(lab, 32, lab.cpu_query(ms(5)))?;
    gate.wait_until("requests wait", |status| status.waiting_requests >= 8)?;
    Ok(pool)
}

/// Checks that the gate goes on parking requests, and has found no reason to stop.
pub fn keeps_parking(gate: &Gate) -> Result<()> {
    let before = gate.status()?.parked_requests;
    let status = gate.wait_until("more requests have been parked", |status| {
        status.parked_requests >= before + 100 || status.breaker.is_some()
    })?;
    assert_eq!(status.breaker, None);
    Ok(())
}
