//! SYNs that never complete, as fast as one sender can.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load},
    flood::{Flood, Sources},
    gate::Gate,
};

use super::{Bystander, assert_memory_is_bounded};
use crate::support::{assert_all_answered, busy_pool, failed_open, ms, pacing_gate};

/// Letting in the line that stood when the breaker opened can take the first second.
const SPAN: Duration = Duration::from_secs(3);
const TUPLES: u16 = 60_000;

/// The daemon runs ahead of the database, so what it takes of their CPU is the database's loss.
const MAX_CPU: f64 = 0.5;

fn withstand(lab: &Lab, gate: &Gate, mut flood: Flood) -> Result<()> {
    let mut bystander = Bystander::new(lab)?;
    let (start, cpu_before) = (Instant::now(), gate.cpu_time()?);
    let sent = flood.run(SPAN, || {
        thread::sleep(ms(50));
        bystander.is_served()
    })?;
    let cpu = (gate.cpu_time()? - cpu_before).div_duration_f64(start.elapsed());

    let status = gate.status()?;
    assert!(status.offered > sent / 2 && status.parked_connections > 0, "{sent}: {status:?}");
    assert_memory_is_bounded(gate, 0)?;
    assert_eq!(failed_open(&status, "stale_heartbeat"), 0);
    assert!(status.breaker.as_ref().is_some_and(|why| why.contains("SYN flood")), "{status:?}");
    assert!(cpu < MAX_CPU, "the daemon took {cpu:.2} of the database's CPU");
    Ok(())
}

fn recovers(lab: &Lab, gate: &Gate) -> Result<()> {
    let status = gate.wait_until("the flood has left no trace", |status| {
        status.holders + status.waiters == 0 && !status.overloaded
    })?;
    assert_eq!(failed_open(&status, "stale_heartbeat"), 0);
    lab.ask("SELECT 1").map(drop)
}

fn an_idle_database_refuses_nobody(sources: Sources) -> Result<()> {
    let lab = Lab::start()?;
    let (gate, flood) = (lab.gate()?, Flood::new(&lab, sources, TUPLES)?);
    let visitors = Load::patient(Arrivals::steady(25.0, SPAN), "SELECT 1".into());
    let visitors = visitors.start(&lab.clients, lab.destination());
    withstand(&lab, &gate, flood)?;
    assert_all_answered(&visitors.finish()?.total());
    recovers(&lab, &gate)
}

fn a_busy_database_works_on(sources: Sources) -> Result<()> {
    let lab = Lab::start()?;
    let (gate, flood) = (pacing_gate(&lab)?, Flood::new(&lab, sources, TUPLES)?);
    let pool = busy_pool(&lab, &gate)?;
    withstand(&lab, &gate, flood)?;
    pool.stop()?;
    recovers(&lab, &gate)
}

#[test]
fn from_one_address_on_an_idle_database() -> Result<()> {
    an_idle_database_refuses_nobody(Sources::One)
}

#[test]
fn from_many_addresses_on_an_idle_database() -> Result<()> {
    an_idle_database_refuses_nobody(Sources::Many)
}

#[test]
fn from_one_address_on_a_busy_database() -> Result<()> {
    a_busy_database_works_on(Sources::One)
}

#[test]
fn from_many_addresses_on_a_busy_database() -> Result<()> {
    a_busy_database_works_on(Sources::Many)
}
