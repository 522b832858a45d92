//! The database restarts under a running gate.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load},
    gate::{Gate, GateOptions},
    hosts::class,
    network::Family,
    wait,
};

use crate::support::{ms, weather_a_storm};

const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

/// Checks that a gate that had been offered `before` connections soon sees new ones again.
fn gate_follows(lab: &Lab, gate: &Gate, before: usize) -> Result<()> {
    let restarted = Instant::now();
    wait::until("the gate sees new connections again", || {
        assert!(restarted.elapsed() < Duration::from_secs(3), "the gate has not followed");
        lab.connect()?;
        // Until the gate is attached again, `status` fails.
        Ok(gate.status().is_ok_and(|status| status.offered > before))
    })
}

#[test]
fn on_all_addresses_after_shedding() -> Result<()> {
    let mut lab = Lab::start()?;
    let gate = lab.gate()?;
    // The refuser's closed connections linger on the port, and must not keep the database off it.
    for family in FAMILIES {
        lab.use_family(family);
        weather_a_storm(&lab, &gate)?;
    }
    let before = gate.wait_until_idle()?.offered;
    lab.database.restart()?;
    assert!(!lab.database.log().contains("could not bind"), "{}", lab.database.log());
    for family in FAMILIES {
        lab.use_family(family);
        assert_eq!(lab.connect()?.value("SELECT 1")?, "1");
    }
    gate_follows(&lab, &gate, before)?;
    weather_a_storm(&lab, &gate)?;
    Ok(())
}

#[test]
fn the_gate_follows_into_a_new_cgroup() -> Result<()> {
    let mut lab = Lab::start()?;
    let gate = lab.gate()?;
    weather_a_storm(&lab, &gate)?;
    let before = gate.wait_until_idle()?.offered;
    lab.restart_in_new_cgroup()?;
    gate_follows(&lab, &gate, before)?;
    weather_a_storm(&lab, &gate)?;
    assert!(gate.wait_until_idle()?.attached);
    Ok(())
}

/// Their retransmissions get in while the gate is away, and their replays then find nobody.
#[test]
fn parked_syns_do_not_open_the_breaker() -> Result<()> {
    let mut lab = Lab::start()?;
    let settings = class("all", "from = [\"0.0.0.0/0\"]\nwait = \"patient\"");
    let gate = lab.gate_with(&GateOptions { limit: Some(1), settings, ..Default::default() })?;
    let storm = Load::patient(Arrivals::steady(200.0, ms(2500)), lab.cpu_query(ms(20)));
    let storm = storm.start(&lab.clients, lab.destination());
    let before = gate.wait_until("many wait", |status| status.waiting_connections > 100)?.offered;
    lab.restart_in_new_cgroup()?;
    thread::sleep(storm.remaining());
    storm.stop()?;
    gate.wait_until_attached()?;
    assert!(gate.wait_until_idle()?.offered > before);
    let log = gate.daemon.log();
    assert!(log.matches("attached").count() >= 2 && !log.contains("breaker open"), "{log}");
    Ok(())
}
