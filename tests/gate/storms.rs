//! Too many new connections: some are shed, and all are told the truth.

use std::{thread, time::Duration};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load},
    gate::{Gate, GateOptions},
    network::Family,
    postgres::Listen,
    process::Signal,
    wait::{self, HANG},
};

use crate::support::{
    ALIVE, REFUSAL, assert_all_answered, burst, cancel_sleepers_in_a_storm, exit_codes,
    fatal_refusal, ms, psql_complaint, storm, weather_a_storm,
};

/// Each refusal is counted once, no slot is left taken, and the next client is let in.
fn sheds_and_recovers(lab: &Lab, gate: &Gate) -> Result<()> {
    let before = gate.status()?;
    let clients = weather_a_storm(lab, gate)?;
    let after = gate.wait_until_idle()?;
    assert_eq!(after.shed - before.shed, clients.refused());
    assert_eq!(after.offered - before.offered, clients.offered);
    assert_eq!(gate.metrics()?.sum("dbweir_shed_total")?, after.shed as f64);
    assert_all_answered(&burst(lab, 1, "SELECT 1".into()).finish()?.total());
    Ok(())
}

fn sheds_on(listen: Listen, families: &[Family]) -> Result<()> {
    let mut lab = Lab::listening(listen)?;
    let gate = lab.gate()?;
    for &family in families {
        lab.use_family(family);
        sheds_and_recovers(&lab, &gate)?;
    }
    Ok(())
}

#[test]
fn shed_on_an_ipv4_listener() -> Result<()> {
    sheds_on(Listen::V4, &[Family::V4])
}

#[test]
fn shed_on_an_ipv6_listener() -> Result<()> {
    sheds_on(Listen::V6, &[Family::V6])
}

#[test]
fn shed_on_a_listener_of_each_family() -> Result<()> {
    sheds_on(Listen::Both, &[Family::V4, Family::V6])
}

#[test]
fn shed_on_a_dual_stack_listener() -> Result<()> {
    sheds_on(Listen::DualStack, &[Family::V4, Family::V6])
}

#[test]
fn shed_with_schedstat_as_the_signal() -> Result<()> {
    let lab = Lab::start()?;
    let arguments = vec!["--sched-source=schedstat".into()];
    let gate = lab.gate_with(&GateOptions { arguments, ..GateOptions::default() })?;
    sheds_and_recovers(&lab, &gate)
}

#[test]
fn the_log_has_no_line_per_connection() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let at_start = gate.daemon.log().lines().count();
    let clients = weather_a_storm(&lab, &gate)?;
    let lines = || gate.daemon.log().lines().count() - at_start;
    wait::until("the storm is logged", || Ok(lines() > 0))?;
    assert!(lines() < clients.refused() / 4, "{} lines", lines());
    Ok(())
}

#[test]
fn psql_shows_the_refusal() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let _storm = storm(&lab, &gate)?;
    // Unlike the lab's own clients, psql asks for TLS first.
    let complaint = psql_complaint(&mut lab.tool("psql"))?;
    assert!(complaint.contains(&format!("FATAL:  {REFUSAL}")), "{complaint}");
    Ok(())
}

#[test]
fn a_cancel_request_gets_through() -> Result<()> {
    cancel_sleepers_in_a_storm(&Lab::start()?)
}

#[test]
fn a_frozen_postmaster_looks_dead() -> Result<()> {
    const NO_RESPONSE: Option<i32> = Some(2);
    let mut lab = Lab::start()?;
    let gate = lab.gate()?;
    let storm = storm(&lab, &gate)?;
    assert_eq!(exit_codes(&lab, lab.tool("pg_isready").arg("--timeout=20"))?, [ALIVE; 4]);

    lab.database.signal(Signal::SIGSTOP)?;
    // The gate may speak for the database until it has been silent for two seconds.
    thread::sleep(Duration::from_secs(3));
    let shed = gate.status()?.shed;
    assert_eq!(exit_codes(&lab, lab.tool("pg_isready").arg("--timeout=2"))?, [NO_RESPONSE; 4]);
    assert_eq!(gate.status()?.shed, shed);
    assert!(!storm.remaining().is_zero());
    Ok(())
}

#[test]
fn beyond_the_refusers_budget_the_kernel_rejects_the_storm_and_nobody_else() -> Result<()> {
    const REJECTED: &str = "Connection refused (os error 111)";
    let mut lab = Lab::start()?;
    let mut quiet = lab.guest()?;
    let mut gate = lab.gate()?;
    let load = Load::patient(Arrivals::steady(2000.0, HANG), lab.cpu_query(ms(20)));
    let storm = load.start(&lab.clients, lab.target());
    let status = gate.wait_until("many are rejected", |status| status.shed_by_reset >= 1000)?;
    assert!(status.shed > status.shed_by_reset && status.offered > status.shed, "{status:?}");
    for _ in 0..10 {
        lab.as_guest(&mut quiet, |lab| lab.ask("SELECT 1"))?;
    }
    let clients = storm.so_far().total();
    assert_eq!(Vec::from_iter(clients.errors.keys()), [REJECTED]);
    assert!(clients.answered > 0 && clients.refusals.contains_key(&fatal_refusal()));

    // A daemon that hangs rejects nobody.
    gate.daemon.signal(Signal::SIGSTOP)?;
    drop(storm);
    wait::until("all get in", || Ok((0..20).all(|_| lab.ask("SELECT 1").is_ok())))
}
