//! A daemon that shares one CPU with hundreds of busy backends keeps its heartbeat.

use std::{fs, process::Command, thread};

use anyhow::Result;
use lab::{
    Lab,
    client::Pool,
    flood::{Flood, Sources},
    gate::GateOptions,
    process::Run,
    wait::HANG,
};

use crate::support::{failed_open, ms};

const BACKENDS: usize = 300;
const PROBES: u16 = 150;

#[test]
fn with_real_time_priority() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    // Only an arrival finds the heartbeat stale. These add no work for the database.
    let mut probes = Flood::new(&lab, Sources::One, PROBES)?;
    // Each is its connection's first query, so none is held back.
    let backends = Pool::looping(&lab, BACKENDS, lab.cpu_query(HANG))?;
    for _ in 0..PROBES {
        probes.send(1)?;
        thread::sleep(ms(20));
    }
    let status = gate.wait_until("the CPU is crowded", |status| status.stretch > 50.0)?;
    assert!(status.offered >= BACKENDS + usize::from(PROBES), "{status:?}");
    assert_eq!(failed_open(&status, "stale_heartbeat"), 0);
    assert!(gate.has_real_time_threads()?);
    backends.abandon()
}

/// As in a cgroup with no real-time budget. It may then starve, and fail open.
#[test]
fn without_it_the_daemon_warns_and_raises_its_session() -> Result<()> {
    let lab = Lab::start()?;
    let source = lab.write_file("refuse.c", "int sched_setscheduler(void) { return -1; }")?;
    let library = source.with_extension("so");
    Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).run()?;
    let wrapper = vec![format!("LD_PRELOAD={}", library.display())];
    let mut gate = lab.gate_with(&GateOptions { wrapper, ..GateOptions::default() })?;
    gate.daemon.wait_for_log("without real-time priority")?;
    assert!(!gate.has_real_time_threads()?);
    let session = fs::read_to_string(format!("/proc/{}/autogroup", gate.daemon.id()))?;
    assert!(session.ends_with("nice -20\n"), "{session}");
    Ok(())
}
