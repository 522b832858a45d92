//! Loads that the database handles well alone: with default settings, nobody is refused.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load, RunningLoad},
    network::Family,
    pgbench::{self, Script},
    process::Run,
};

use crate::support::{assert_all_answered, burst, gate_with_one_slot, ms};

fn all_are_answered(lab: &Lab, start: impl FnOnce() -> RunningLoad) -> Result<()> {
    let gate = lab.gate()?;
    let clients = start().finish()?.total();
    assert_all_answered(&clients);
    let status = gate.wait_until_idle()?;
    assert_eq!((status.offered, status.shed), (clients.offered, 0));
    Ok(())
}

#[test]
fn half_of_capacity() -> Result<()> {
    let lab = Lab::start()?;
    let capacity = pgbench::capacity(&lab, ms(20), Duration::from_secs(1))?;
    let arrivals = Arrivals::steady(capacity / 2.0, Duration::from_secs(4));
    let load = Load::patient(arrivals, lab.cpu_query(ms(20)));
    all_are_answered(&lab, || load.start(&lab.clients, lab.target()))
}

#[test]
fn two_hundred_connections_at_once() -> Result<()> {
    let lab = Lab::start()?;
    all_are_answered(&lab, || burst(&lab, 200, "SELECT 1".into()))
}

#[test]
fn fifty_sleepers() -> Result<()> {
    let lab = Lab::start()?;
    all_are_answered(&lab, || burst(&lab, 50, "SELECT pg_sleep(1)".into()))
}

#[test]
fn eight_threads_open_a_pool_of_256() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let report = lab
        .tool("pgbench")
        .args(["--client=256", "--jobs=8", "--transactions=1"])
        .args(Script::Custom("SELECT 1".into()).arguments(&lab)?)
        .run()?;
    assert!(report.contains("processed: 256/256"), "{report}");
    let status = gate.wait_until_idle()?;
    assert!(status.offered >= 256 && status.shed == 0, "{status:?}");
    Ok(())
}

#[test]
fn an_idle_connection_holds_nothing() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let (mut used, _unused) = (lab.connect()?, lab.connect()?);
    used.query(&lab.cpu_query(ms(5)))?;
    assert_eq!(gate.wait_until_idle()?.offered, 2);
    Ok(())
}

#[test]
fn the_database_sees_the_address_of_a_client_that_was_parked() -> Result<()> {
    let mut lab = Lab::start()?;
    let gate = gate_with_one_slot(&lab)?;
    for family in [Family::V4, Family::V6] {
        lab.use_family(family);
        let before = gate.wait_until_idle()?.parked_connections;
        // Any other address divides by zero.
        let address = lab.client_address();
        let check = format!("SELECT 1 / (inet_client_addr() = '{address}')::int");
        let query = format!("{}; {check}", lab.cpu_query(ms(10)));
        assert_all_answered(&burst(&lab, 10, query).finish()?.total());
        gate.wait_until("logins were parked", |status| status.parked_connections > before)?;
    }
    Ok(())
}
