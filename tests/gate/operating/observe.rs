//! Observe mode counts what the gate would do, and does none of it.

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load},
    wait::{self, HANG},
};

use super::{attached, line_up, main_gate, nobody_was_lost, patient_gate};
use crate::support::{ms, weather_a_storm};

#[test]
fn a_storm_is_counted_and_left_alone() -> Result<()> {
    let lab = Lab::start()?;
    let gate = attached(&lab, &main_gate("mode = \"observe\""))?;
    lab.ask("SELECT 1")?;
    let calm = gate.wait_until("the visit is counted", |status| status.offered == 1)?;
    assert_eq!((&*calm.mode, calm.would_wait, calm.at_risk), ("observe", 0, 0));

    // Three times the capacity: nothing holds these clients back, and the server has its limits.
    let load = Load::patient(Arrivals::steady(150.0, HANG), lab.cpu_query(ms(20)));
    let storm = Load { patience: Some(ms(500)), ..load }.start(&lab.clients, lab.target());
    let status = gate.wait_until("clients are at risk", |status| status.at_risk >= 20)?;
    assert!(status.would_wait >= status.at_risk, "{status:?}");
    let class = status.class("default")?;
    assert_eq!((class.would_wait, class.at_risk), (status.would_wait, status.at_risk));
    let touched = [status.waiters, status.parked_connections, status.parked_requests, status.shed];
    assert_eq!(touched, [0; 4]);
    let clients = storm.so_far().total();
    assert_eq!((clients.refusals, clients.errors), ([].into(), [].into()));
    Ok(())
}

#[test]
fn enforcing_starts_on_command() -> Result<()> {
    let lab = Lab::start()?;
    let gate = attached(&lab, &main_gate("mode = \"observe\""))?;
    gate.set("mode=enforce")?;
    weather_a_storm(&lab, &gate)?;
    assert_eq!(gate.status()?.mode, "enforce");
    Ok(())
}

#[test]
fn the_off_switch_releases_every_waiter() -> Result<()> {
    let lab = Lab::start()?;
    let gate = attached(&lab, &patient_gate(&lab, 1))?;
    let clients = line_up(&lab, &gate)?;
    gate.set("mode=observe")?;
    let status = gate.status()?;
    assert_eq!((&*status.mode, status.waiters), ("observe", 0));
    nobody_was_lost(&gate, clients)
}

#[test]
fn a_quota_is_set_only_while_enforcing() -> Result<()> {
    let lab = Lab::start()?;
    let backups = lab.cgroup().child("backups").make_with_cpu_controller()?;
    let _hog = lab.hog(&backups)?;
    let class = backups.class("backups", "elastic = true");
    let gate = attached(&lab, &main_gate(&format!("mode = \"observe\"\n{class}")))?;
    let enough = backups.cpu_time()? + ms(1000);
    wait::until("the background work has run for a while", || {
        assert_eq!(backups.quota()?, None);
        Ok(backups.cpu_time()? > enough)
    })?;
    gate.set("mode=enforce")?;
    wait::until("a quota is set", || Ok(backups.quota()?.is_some()))?;
    gate.set("mode=observe")?;
    wait::until("the quota is lifted", || Ok(backups.quota()?.is_none()))
}
