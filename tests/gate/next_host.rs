//! Clients that are given several hosts.

use anyhow::Result;
use lab::{Lab, process::Process, wire::tls::Version};

use crate::support::{ALIVE, REFUSAL, during_overload, exit_codes, psql_complaint, storm};

fn writers_reach_the_primary(mut lab: Lab) -> Result<()> {
    let _primary = lab.add_primary()?;
    let gate = lab.gate()?;
    let _storm = storm(&lab, &gate)?;
    let mut writer = lab.tool("psql");
    writer.env("PGHOST", format!("{},{}", lab.address.ip(), lab.client_address()));
    writer.env("PGTARGETSESSIONATTRS", "read-write");
    writer.args(["--no-psqlrc", "--command=CREATE TEMPORARY TABLE written ()"]);
    // These share the storm's CPU, and more at once could hold it up for a long time.
    for _ in 0..3 {
        during_overload(&gate, || {
            let writers = [(); 5].map(|()| Process::start(&mut writer, lab.dir()));
            writers.into_iter().try_for_each(|writer| writer?.finish().map(drop))
        })?;
    }
    during_overload(&gate, || {
        assert_eq!(exit_codes(&lab, lab.tool("pg_isready").arg("--timeout=20"))?, [ALIVE; 4]);
        Ok(())
    })
}

#[test]
fn a_storm_on_a_standby_fails_no_writer() -> Result<()> {
    writers_reach_the_primary(Lab::start()?)
}

#[test]
fn an_encrypted_storm_on_a_standby_fails_no_writer() -> Result<()> {
    writers_reach_the_primary(Lab::encrypted(Version::Tls13)?)
}

/// A pool that did not ask for a writable session would keep a standby's long after the storm.
/// And repmgr, which pings under its own name, would take `57P03` for a dead primary.
#[test]
fn a_primary_sends_nobody_on_and_answers_any_ping() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let gate = lab.gate()?;
    let _storm = storm(&lab, &gate)?;
    let (host, port) = (lab.address.ip(), lab.address.port());
    let mut psql = lab.tool("psql");
    psql.env("PGHOST", format!("{host},{host}")).env("PGPORT", format!("{port},1"));
    let complaint = psql_complaint(&mut psql)?;
    assert!(complaint.contains(REFUSAL) && !complaint.contains("port 1 "), "{complaint}");
    let mut probe = lab.tool("pg_isready");
    assert_eq!(exit_codes(&lab, probe.arg("--timeout=20").env("PGAPPNAME", "ha"))?, [ALIVE; 4]);
    Ok(())
}
