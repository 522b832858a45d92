//! Loads that the database handles well alone: with default settings, nobody is refused.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load, Pool, RunningLoad, Session},
    gate::GateOptions,
    network::Family,
    pgbench::{self, Script},
    process::{Process, Run},
    wire::tls::Version,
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
fn three_seconds_of_work_within_one() -> Result<()> {
    let lab = Lab::start()?;
    let load = Load::patient(Arrivals::steady(60.0, ms(1000)), lab.cpu_query(ms(50)));
    all_are_answered(&lab, || load.start(&lab.clients, lab.target()))
}

#[test]
fn three_hundred_logins_under_tls_within_a_second() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let load = Load::patient(Arrivals::steady(375.0, ms(800)), "SELECT 1".into());
    all_are_answered(&lab, || load.start(&lab.clients, lab.target()))
}

/// Only transactions that queue for each other's locks are tried, and never a statement beside them.
#[test]
fn a_convoy_is_parked_and_a_ping_beside_it_is_not() -> Result<()> {
    let mut lab = Lab::start()?;
    pgbench::initialize(&lab, 1)?;
    let mut monitor = lab.guest()?;
    let settings = monitor.class("monitor", "");
    let gate = lab.gate_with_settings(&settings)?;
    let pings = lab.as_guest(&mut monitor, |lab| Pool::looping(lab, 1, lab.cpu_query(ms(1))))?;
    let mut tpcb = lab.tool("pgbench");
    let _tpcb = Process::start(tpcb.args(["--client=64", "--time=600"]), lab.dir())?;
    let status = gate.wait_until("transactions are parked", |it| it.parked_requests >= 200)?;
    assert_eq!((status.class("monitor")?.parked, status.shed), (0, 0));
    pings.stop().map(drop)
}

#[test]
fn a_fixed_limit_holds_for_statements_that_sleep() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate_with(&GateOptions { limit: Some(4), ..GateOptions::default() })?;
    let pool = Pool::looping(&lab, 40, "SELECT pg_sleep(0.05)".into())?;
    gate.wait_until("all but four wait", |status| status.waiting_requests == 36)?;
    let mut observer = Session::open(&lab.clients, lab.local_target())?;
    let sleeping = "SELECT pid, query_start FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    for _ in 0..20 {
        // The view is no snapshot, so one reading may have both a statement and its successor.
        let (first, second) = (observer.query(sleeping)?, observer.query(sleeping)?);
        let at_once = first.iter().filter(|statement| second.contains(statement)).count();
        assert!(at_once <= 4, "{at_once} run at once");
        std::thread::sleep(ms(25));
    }
    pool.stop().map(drop)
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
