//! The database restarts under a running gate.

use std::time::{Duration, Instant};

use anyhow::Result;
use lab::{Lab, gate::Gate, network::Family, wait};

use crate::support::weather_a_storm;

/// Sheds on both families first, so that the refuser has left its traces on both.
fn shed_on_both_families(lab: &mut Lab, gate: &Gate) -> Result<()> {
    for family in [Family::V4, Family::V6] {
        lab.use_family(family);
        weather_a_storm(lab, gate)?;
    }
    Ok(())
}

#[test]
fn on_all_addresses_after_shedding() -> Result<()> {
    let mut lab = Lab::start()?;
    let gate = lab.gate()?;
    shed_on_both_families(&mut lab, &gate)?;
    lab.database.restart()?;
    assert!(!lab.database.log().contains("could not bind"), "{}", lab.database.log());
    for family in [Family::V4, Family::V6] {
        lab.use_family(family);
        assert_eq!(lab.connect()?.value("SELECT 1")?, "1");
    }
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
    let restarted = Instant::now();
    wait::until("the gate sees new connections again", || {
        assert!(restarted.elapsed() < Duration::from_secs(3), "the gate has not followed");
        lab.connect()?;
        Ok(gate.status()?.offered > before)
    })?;
    weather_a_storm(&lab, &gate)?;
    assert!(gate.wait_until_idle()?.attached);
    Ok(())
}
