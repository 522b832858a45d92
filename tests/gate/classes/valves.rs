//! One client's storm hurts only that client.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load},
    pgbench,
    process::Process,
};

use super::{assert_some_refused, psql};
use crate::support::{assert_all_answered, ms, storm};

#[test]
fn a_quiet_host_is_not_shed_and_its_parallel_dump_finishes() -> Result<()> {
    let mut lab = Lab::start()?;
    pgbench::initialize(&lab, 1)?;
    let mut quiet = lab.guest()?;
    let gate = lab.gate()?;
    let storm = storm(&lab, &gate)?;
    lab.as_guest(&mut quiet, |lab| {
        let arrivals = Arrivals::steady(6.0, Duration::from_secs(3));
        let load = Load::patient(arrivals, lab.cpu_query(ms(20))).start(&lab.clients, lab.target());
        let mut dump = lab.tool("pg_dump");
        dump.args(["--jobs=8", "--format=directory", "--no-sync", "--file=dump"]);
        Process::start(&mut dump, lab.dir())?.finish()?;
        load.finish().map(|report| assert_all_answered(&report.total()))
    })?;
    assert!(!storm.remaining().is_zero());
    assert_some_refused(&storm.stop()?.total());
    Ok(())
}

#[test]
fn a_local_client_has_the_valve_of_its_cgroup() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut noisy = lab.local_guest()?;
    let mut quiet = lab.local_guest()?.in_cgroup(&lab.cgroup().child("quiet").make()?);
    let gate = lab.gate()?;
    let storm = lab.as_guest(&mut noisy, |lab| storm(lab, &gate))?;
    // In the storm's own valve, nine in ten of these would be shed.
    for _ in 0..6 {
        lab.as_guest(&mut quiet, psql)?;
    }
    assert!(!storm.remaining().is_zero());
    assert_some_refused(&storm.stop()?.total());
    Ok(())
}
