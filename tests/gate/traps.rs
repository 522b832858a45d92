//! Habits of the kernel, the database and its clients that a gate could easily get wrong.

use anyhow::Result;
use lab::{
    Lab,
    bpf::{Allows, attach_program},
    client::{Pool, Step},
    gate::GateOptions,
    hosts::Quota,
    services::Kind,
};

use crate::support::{gate_with_one_slot, ms, weather_a_storm, with_own_mounts};

#[track_caller]
fn assert_will_not_start(lab: &Lab, options: &GateOptions, advice: &str) {
    let complaint = format!("{:#}", lab.gate_with(options).err().expect("the gate is attached"));
    assert!(complaint.contains(advice), "{complaint}");
}

#[test]
fn an_ancestors_program_is_not_displaced() -> Result<()> {
    let lab = Lab::start()?;
    attach_program(&lab.cgroup().path(), Allows::Override)?;
    assert_will_not_start(&lab, &GateOptions::default(), "BPF_F_ALLOW_MULTI");
    Ok(())
}

#[test]
fn hidden_cgroups_are_explained() -> Result<()> {
    // What `ip netns exec` does.
    let wrapper = with_own_mounts("umount --lazy /sys && mount -t sysfs sysfs /sys");
    let options = GateOptions { wrapper, ..GateOptions::default() };
    assert_will_not_start(&Lab::start()?, &options, "nsenter --net");
    Ok(())
}

/// Throttled time counts as a wait for a CPU, so the CPUs are only those that the quota allows.
#[test]
fn a_database_under_a_quota_is_judged_by_it() -> Result<()> {
    let lab = Lab::start()?;
    let quota = Quota { time: ms(10), period: ms(20) };
    lab.database_cgroup()?.make_with_cpu_controller()?.set_quota(quota)?;
    let gate = lab.gate()?;
    weather_a_storm(&lab, &gate)?;
    assert_eq!(gate.wait_until_idle()?.cpus, quota.cpus());
    Ok(())
}

/// Since Linux 6.12, the wait for a CPU that `schedstat` gives can include a sleep.
#[test]
fn sleep_is_not_taken_for_congestion() -> Result<()> {
    let lab = Lab::start()?;
    for source in ["tracepoints", "schedstat"] {
        let arguments = vec![format!("--sched-source={source}")];
        let gate = lab.gate_with(&GateOptions { arguments, ..GateOptions::default() })?;
        let pool = Pool::looping(&lab, 32, "SELECT pg_sleep(0.1)".into())?;
        gate.wait_until("many sleeps have ended, and nobody waits for a CPU", |status| {
            status.requests >= 200 && status.stretch < 2.0 && !status.parking_requests
        })?;
        pool.stop()?;
    }
    Ok(())
}

#[test]
fn an_advisory_lock_does_not_stall_a_pool() -> Result<()> {
    a_session_lock_stalls_nobody(&Lab::start()?, ["pg_advisory_lock(1)", "pg_advisory_unlock(1)"])
}

#[test]
fn get_lock_does_not_stall_a_pool() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    a_session_lock_stalls_nobody(&lab, ["GET_LOCK('one', 60)", "RELEASE_LOCK('one')"])
}

/// No flag tells of such a lock, so its owner is parked behind sessions that wait for it.
fn a_session_lock_stalls_nobody(lab: &Lab, lock_and_unlock: [&str; 2]) -> Result<()> {
    let gate = gate_with_one_slot(lab)?;
    let work = lab.cpu_query(ms(4));
    let turn = lock_and_unlock.map(|call| format!("SELECT ({work}), {call}"));
    let pool = Pool::start(lab, 8, move |_| turn.clone().map(Step::Query).into())?;
    gate.wait_until("requests have been parked", |status| status.parked_requests >= 30)?;
    pool.stop()?;
    // A stall would have ended only at the longest wait, which is counted here.
    assert_eq!(gate.wait_until_idle()?.fail_open, 0);
    Ok(())
}
