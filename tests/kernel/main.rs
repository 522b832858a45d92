//! What depends on the kernel's version. `cargo xtask test --kernel` runs these in its guests.
//!
//! Emulation is slow and uneven, so the limit is fixed, and each test waits for what it needs.

// These are shared with the tests on the host, which use the rest.
#[allow(dead_code)]
#[path = "../gate/support.rs"]
mod support;
mod time_wait;
mod whole_host;

use anyhow::Result;
use lab::{
    Lab,
    client::Pool,
    gate::Gate,
    network::Family,
    process::{Run, Signal},
    wait,
    wire::tls::Version,
};

use crate::support::{
    assert_all_answered, burst, failed_open, fatal_refusal, gate_with_one_slot, ms, one_slot_and,
};

const CROWD: usize = 6;

/// Returns once its requests are being parked, and some have been replayed.
fn paced_pool(lab: &Lab, gate: &Gate) -> Result<Pool> {
    let before = gate.status()?.parked_requests;
    let pool = Pool::looping(lab, CROWD, lab.cpu_query(ms(20)))?;
    gate.wait_until("requests wait", |status| {
        status.waiting_requests > 1 && status.parked_requests >= before + 3 * CROWD
    })?;
    Ok(pool)
}

/// TCP's own retransmission would hide a replay that was lost or damaged.
fn assert_replays_arrived(gate: &Gate) -> Result<()> {
    let status = gate.wait_until_idle()?;
    assert_eq!(status.breaker, None);
    // It may also just beat one that is on its way. A real fault would hit most of a crowd.
    let missed = failed_open(&status, "replay_missed");
    assert!(missed <= 2, "{missed} replays were missed");
    Ok(())
}

#[test]
#[ignore = "for a guest"]
fn syns_and_requests_are_replayed_and_the_hasty_are_shed() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut hasty = lab.guest()?;
    let gate = lab.gate_with(&one_slot_and(hasty.class("hasty", "wait = \"nowait\"")))?;
    for family in [Family::V4, Family::V6] {
        lab.use_family(family);
        let before = gate.status()?.parked_connections;
        assert_all_answered(&burst(&lab, CROWD, "SELECT 1".into()).finish()?.total());
        assert!(gate.status()?.parked_connections > before);

        wait::until("a new connection is shed", || {
            let load = lab.as_guest(&mut hasty, |lab| burst(lab, CROWD, "SELECT 1".into()));
            let clients = load.finish()?.total();
            assert_eq!(clients.errors, [].into());
            Ok(clients.refusals.contains_key(&fatal_refusal()))
        })?;
    }
    paced_pool(&lab, &gate)?.stop()?;
    assert_replays_arrived(&gate)
}

#[test]
#[ignore = "for a guest"]
fn a_frozen_and_then_killed_daemon_fails_open() -> Result<()> {
    let lab = Lab::start()?;
    let mut gate = gate_with_one_slot(&lab)?;
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        let before = failed_open(&gate.status()?, "stale_heartbeat");
        let pool = paced_pool(&lab, &gate)?;
        gate.daemon.signal(signal)?;
        assert_all_answered(&burst(&lab, 2, "SELECT 1".into()).finish()?.total());
        // Each of its connections first gets the answer that it waits for.
        pool.stop()?;
        if signal == Signal::SIGSTOP {
            gate.daemon.signal(Signal::SIGCONT)?;
            assert!(failed_open(&gate.wait_until_idle()?, "stale_heartbeat") > before);
        }
    }
    Ok(())
}

/// These programs load apart from the others, and the daemon would go on without them.
#[test]
#[ignore = "for a guest"]
fn the_uprobe_the_tracepoints_and_the_tag_work() -> Result<()> {
    let mut lab = Lab::encrypted(Version::Tls13)?;
    let backup = lab.cgroup().child("backup").make()?;
    let mut options = one_slot_and(backup.class("backup", "elastic = true"));
    options.arguments.push("--sched-source=tracepoints".into());
    let gate = lab.gate_with(&options)?;

    // Under TLS, only the uprobe can tell that a request may be parked.
    paced_pool(&lab, &gate)?.stop()?;
    assert_replays_arrived(&gate)?;
    assert!(gate.metrics()?.sum("dbweir_sched_latency_seconds_count")? > 0.0);

    // From another host, only the tag can tell a client's cgroup.
    let mut job = lab.guest()?.in_cgroup(&backup);
    lab.as_guest(&mut job, |lab| {
        lab.tool("psql").env("PGSSLMODE", "disable").arg("-cSELECT").run()
    })?;
    assert_eq!(gate.status()?.class("backup")?.offered, 1);
    Ok(())
}
