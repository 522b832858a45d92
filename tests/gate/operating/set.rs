//! `dbweir set` changes a running gate, wholly or not at all.

use anyhow::Result;
use lab::{
    Lab,
    gate::{Gate, GateOptions},
    process::{Run, Signal},
    wait,
};

use super::{OTHER_PORT, assert_refused, attached, main_gate, other_server, plain_gate};
use crate::support::weather_a_storm;

fn limits(gate: &Gate) -> Result<Vec<u32>> {
    Ok(gate.statuses()?.iter().map(|status| status.limit).collect())
}

#[test]
fn one_gate_or_all() -> Result<()> {
    let lab = Lab::start()?;
    let _other = other_server(&lab)?;
    let gate = attached(&lab, &(main_gate("") + &plain_gate(OTHER_PORT)))?;
    gate.set("limit=77")?;
    assert_eq!(limits(&gate)?, [77, 77]);
    gate.set("--gate plain limit=3 mode=observe")?;
    assert_eq!(limits(&gate)?, [77, 3]);
    assert_eq!(
        Vec::from_iter(gate.statuses()?.into_iter().map(|it| it.mode)),
        ["enforce", "observe"]
    );
    gate.set("--gate main limit=auto")?;
    wait::until("the gate picks its own limit", || Ok(limits(&gate)?[0] < 77))
}

#[test]
fn a_retuned_gate_weathers_a_storm() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    gate.set("target=50ms drop_mode=both grace_count=3 newest_first=false")?;
    weather_a_storm(&lab, &gate).map(drop)
}

#[test]
fn a_mistake_changes_nothing() -> Result<()> {
    let lab = Lab::start()?;
    let gate = attached(&lab, &main_gate("limit = 5"))?;
    for (mistake, culprit) in [
        ("limt=4", "limt"),
        ("port=6000", "port"),
        ("mode=watch", "mode"),
        ("target=1h", "target"),
        ("drop_mode=fast", "drop_mode"),
        ("grace_count=-1", "grace_count"),
        ("newest_first=perhaps", "newest_first"),
        ("observe", "observe"),
        ("--gate=mian", "no such gate"),
    ] {
        assert_refused(gate.command("set")?.args(["limit=9", mistake]), &[culprit])?;
    }
    assert_refused(gate.command("set")?.args(["mode=observe", "limit=0"]), &["limit"])?;
    let status = gate.status()?;
    assert_eq!((&*status.mode, status.limit), ("enforce", 5));
    Ok(())
}

#[test]
fn the_off_switch_outlasts_crashes_and_restarts_until_a_reload() -> Result<()> {
    let lab = Lab::start()?;
    let mut gate = attached(&lab, &main_gate(""))?;
    let said = gate.set("mode=observe")?;
    assert_eq!(said, "main: mode is now observe (was enforce)\n");
    let restart = |mut gate: Gate, signal| {
        gate.daemon.end(signal)?;
        attached(&lab, &main_gate(""))
    };
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        gate = restart(gate, signal)?;
        assert_eq!(gate.status()?.mode, "observe");
        let status = gate.command("status")?.run()?;
        assert!(status.contains("mode=observe in place of enforce"), "{status}");
    }
    assert_eq!(gate.command("reload")?.run()?, "main: mode is now enforce (was observe)\n");
    gate = restart(gate, Signal::SIGKILL)?;
    assert_eq!(gate.status()?.mode, "enforce");
    assert!(!gate.command("status")?.run()?.contains("override"));
    assert_eq!(gate.command("reload")?.run()?, "No setting has changed.\n");
    Ok(())
}

#[test]
fn the_off_switch_works_even_if_it_cannot_be_saved() -> Result<()> {
    let lab = Lab::start()?;
    let wrapper = vec![format!("STATE_DIRECTORY={}", lab.dir().join("missing").display())];
    let gate = lab.gate_with(&GateOptions { wrapper, ..Default::default() })?;
    let said = gate.set("mode=observe")?;
    assert!(said.contains("warning: a restart will undo this"), "{said}");
    assert_eq!(gate.status()?.mode, "observe");
    Ok(())
}

#[test]
fn a_reload_undoes_it_with_no_file_too() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    gate.set("mode=observe")?;
    assert_eq!(gate.command("reload")?.run()?, "main: mode is now enforce (was observe)\n");
    Ok(())
}
