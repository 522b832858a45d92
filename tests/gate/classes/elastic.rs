//! Background work is paced, and its cgroups are left as they were found.

use anyhow::Result;
use lab::{
    Lab,
    client::Pool,
    gate::Gate,
    hosts::{Cgroup, Quota},
    process::{Run, Signal},
    wait,
};

use crate::support::ms;

const ELASTIC: &str = "elastic = true";

/// Quotas that an operator set: below the least share, and above the most.
const TIGHT: Quota = Quota { time: ms(4), period: ms(200) };
const LOOSE: Quota = Quota { time: ms(45), period: ms(50) };

fn cgroup(lab: &Lab, name: &str, quota: Option<Quota>) -> Result<Cgroup> {
    let cgroup = lab.cgroup().child(name).make_with_cpu_controller()?;
    quota.map_or(Ok(()), |quota| cgroup.set_quota(quota))?;
    Ok(cgroup)
}

fn elastic_gate(lab: &Lab, cgroups: &[&Cgroup]) -> Result<Gate> {
    let classes = (cgroups.iter().enumerate())
        .map(|(number, cgroup)| cgroup.class(&format!("background-{number}"), ELASTIC));
    lab.gate_with_settings(&String::from_iter(classes))
}

fn wait_for_quota(cgroup: &Cgroup, what: &str, holds: impl Fn(f64) -> bool) -> Result<()> {
    wait::until(&format!("the quota {what}"), || {
        Ok(cgroup.quota()?.is_some_and(|quota| holds(quota.cpus())))
    })
}

fn wait_until_paced(cgroup: &Cgroup) -> Result<()> {
    wait_for_quota(cgroup, "is the gate's", |cpus| cpus <= 0.75)
}

#[test]
fn the_quota_grows_on_an_idle_cpu_and_shrinks_on_a_busy_one() -> Result<()> {
    let lab = Lab::start()?;
    let backup = cgroup(&lab, "backup", None)?;
    let gate = elastic_gate(&lab, &[&backup])?;
    wait_for_quota(&backup, "is small", |cpus| cpus < 0.1)?;
    let _hog = lab.hog(&backup)?;
    wait_for_quota(&backup, "has grown", |cpus| cpus > 0.15)?;
    assert!(gate.status()?.elastic_share > Some(0.05));

    let _foreground = Pool::looping(&lab, 4, lab.cpu_query(ms(5)))?;
    wait_for_quota(&backup, "has shrunk", |cpus| cpus < 0.1)?;
    gate.wait_until("the share is the least", |status| status.elastic_share == Some(0.05))?;
    assert!((0.05..0.15).contains(&gate.metrics()?.sum("dbweir_elastic_share")?));
    Ok(())
}

#[test]
fn an_operators_tighter_quota_is_never_loosened() -> Result<()> {
    let lab = Lab::start()?;
    let (tight, free) = (cgroup(&lab, "tight", Some(TIGHT))?, cgroup(&lab, "free", None)?);
    let mut gate = elastic_gate(&lab, &[&tight, &free])?;
    let _hogs = [lab.hog(&tight)?, lab.hog(&free)?];
    let stays_tight = |limit: Quota| {
        let share = gate.status()?.elastic_share.unwrap_or_default();
        wait::until("the share has grown", || {
            let quota = tight.quota()?;
            assert!(quota.is_some_and(|it| it.cpus() <= limit.cpus()), "{quota:?}");
            Ok(gate.status()?.elastic_share > Some(share + 0.06))
        })
    };
    stays_tight(TIGHT)?;
    // The same goes for one that is set while the gate runs.
    let tighter = Quota { time: TIGHT.time / 2, ..TIGHT };
    tight.set_quota(tighter)?;
    stays_tight(tighter)?;
    wait_until_paced(&free)?;
    gate.daemon.end(Signal::SIGTERM)?;
    assert_eq!(tight.quota()?, Some(tighter));
    Ok(())
}

#[test]
fn a_cgroup_that_holds_the_database_is_never_touched() -> Result<()> {
    let lab = Lab::start()?;
    let own = lab.database_cgroup()?.make_with_cpu_controller()?;
    let (ancestor, backup) = (lab.cgroup(), cgroup(&lab, "backup", None)?);
    let mut gate = elastic_gate(&lab, &[&own, &ancestor, &backup])?;
    wait_until_paced(&backup)?;
    gate.daemon.wait_for_log("WARN")?;
    gate.daemon.wait_for_log(&own.name().to_string_lossy())?;
    assert_eq!([own.quota()?, ancestor.quota()?], [None, None]);
    Ok(())
}

#[test]
fn a_cgroup_that_appears_later_gets_its_quota() -> Result<()> {
    let lab = Lab::start()?;
    let backup = lab.cgroup().child("backup");
    let _gate = elastic_gate(&lab, &[&backup])?;
    wait_until_paced(&backup.make_with_cpu_controller()?)
}

/// Ends a gate by `signal` while it paces two cgroups. After `recover`, both must be as before.
fn quotas_are_restored(
    signal: Signal,
    recover: fn(&Lab, &Gate, &[&Cgroup]) -> Result<()>,
) -> Result<()> {
    let lab = Lab::start()?;
    let cgroups = [&cgroup(&lab, "free", None)?, &cgroup(&lab, "loose", Some(LOOSE))?];
    let mut gate = elastic_gate(&lab, &cgroups)?;
    cgroups.into_iter().try_for_each(wait_until_paced)?;
    gate.daemon.end(signal)?;
    recover(&lab, &gate, &cgroups)?;
    assert_eq!([cgroups[0].quota()?, cgroups[1].quota()?], [None, Some(LOOSE)]);
    Ok(())
}

#[test]
fn quotas_are_restored_on_exit() -> Result<()> {
    quotas_are_restored(Signal::SIGTERM, |_, _, _| Ok(()))
}

#[test]
fn after_a_crash_the_restore_command_restores_quotas() -> Result<()> {
    quotas_are_restored(Signal::SIGKILL, |_, gate, cgroups| {
        cgroups.iter().copied().try_for_each(wait_until_paced)?;
        // A service manager runs it after every stop, so also with nothing left to restore.
        (0..2).try_for_each(|_| gate.command("restore")?.run().map(drop))
    })
}

#[test]
fn after_a_crash_a_start_with_no_classes_restores_quotas() -> Result<()> {
    quotas_are_restored(Signal::SIGKILL, |lab, _, _| lab.gate().map(drop))
}

#[test]
fn after_a_crash_the_gates_own_quota_is_not_taken_for_the_operators() -> Result<()> {
    quotas_are_restored(Signal::SIGKILL, |lab, _, cgroups| {
        let mut gate = elastic_gate(lab, cgroups)?;
        cgroups.iter().copied().try_for_each(wait_until_paced)?;
        gate.daemon.end(Signal::SIGTERM).map(drop)
    })
}

#[test]
fn elastic_requests_are_parked_even_with_slots_free() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut backfill = lab.guest()?;
    let gate = lab.gate_with_settings(&backfill.class("backfill", ELASTIC))?;
    let pool = lab.as_guest(&mut backfill, |lab| Pool::looping(lab, 1, lab.cpu_query(ms(10))))?;
    let mut foreground = lab.connect()?;
    wait::until("elastic requests have been parked", || {
        foreground.query("SELECT 1")?;
        Ok(gate.status()?.class("backfill")?.parked >= 10)
    })?;
    assert!(pool.stop()?.count() >= 10);
    let status = gate.wait_until_idle()?;
    assert_eq!(status.class("default")?.parked, 0);
    assert_eq!((status.shed, status.fail_open), (0, 0));
    Ok(())
}
