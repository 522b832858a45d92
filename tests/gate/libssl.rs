//! The gate reads encrypted replies through a probe on the server's own libssl.

use std::{fs, os::unix::fs::symlink};

use anyhow::Result;
use lab::{
    Lab,
    client::Pool,
    gate::{Gate, GateOptions},
    libssl::mapped_libssl,
    process::Process,
    wait,
    wire::tls::Version,
};

use crate::support::{busy_pool, keeps_parking, ms, pacing_gate, storm};

#[test]
fn the_lab_s_server_maps_only_its_private_copy() -> Result<()> {
    for version in [Version::Tls12, Version::Tls13] {
        let lab = Lab::encrypted(version)?;
        let mut session = lab.connect()?;
        let backend = session.value("SELECT pg_backend_pid()")?;
        let spoken = format!("SELECT version FROM pg_stat_ssl WHERE pid = {backend}");
        assert_eq!(session.value(&spoken)?, version.name());

        let private = lab.database.libssl()?;
        assert!(private.starts_with(lab.dir()) && !private.is_symlink());
        assert_eq!(mapped_libssl(&backend)?, [private].into());
    }
    Ok(())
}

fn paces_a_pool(lab: &Lab, gate: &Gate) -> Result<()> {
    let pool = busy_pool(lab, gate)?;
    keeps_parking(gate)?;
    pool.stop().map(drop)
}

/// Puts a new file in the library's place, as a package manager does.
fn upgrade(lab: &Lab) -> Result<()> {
    let (library, fresh) = (lab.database.libssl()?, lab.dir().join("fresh.so"));
    fs::copy(&library, &fresh)?;
    Ok(fs::rename(fresh, library)?)
}

#[test]
fn connections_older_than_the_gate_are_paced() -> Result<()> {
    for version in [Version::Tls12, Version::Tls13] {
        let lab = Lab::encrypted(version)?;
        let pool = Pool::looping(&lab, 32, lab.cpu_query(ms(5)))?;
        let gate = pacing_gate(&lab)?;
        keeps_parking(&gate)?;
        pool.stop()?;
        assert_eq!(gate.status()?.offered, 0);
    }
    Ok(())
}

#[test]
fn the_probe_finds_a_library_that_has_been_replaced() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    upgrade(&lab)?;
    paces_a_pool(&lab, &pacing_gate(&lab)?)
}

#[test]
fn the_probe_follows_an_upgrade_and_a_restart() -> Result<()> {
    let mut lab = Lab::encrypted(Version::Tls13)?;
    let gate = pacing_gate(&lab)?;
    upgrade(&lab)?;
    paces_a_pool(&lab, &gate)?;
    // Only now does the server load the new file.
    lab.database.restart()?;
    gate.wait_until_attached()?;
    paces_a_pool(&lab, &gate)
}

/// A probe is set on a file, so it fires for every process that maps the library.
#[test]
fn the_probe_reads_nobody_but_the_database() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let (gate, library) = (lab.gate()?, lab.database.libssl()?);
    let mut psql = lab.tool("psql");
    psql.envs(library.parent().map(|dir| ("LD_LIBRARY_PATH", dir)));
    let psql = Process::start(psql.arg("--command=SELECT pg_sleep(600)"), lab.dir())?;
    let sleeper = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    let backend = wait::until_some("psql has spoken", || Ok(lab.ask(sleeper)?.pop()))?;
    assert_eq!(mapped_libssl(&psql.id().to_string())?, [library].into());

    let was_read = |pid| anyhow::Ok(gate.word_in_array("WRITES", pid)? == pid);
    assert!(was_read(backend.parse()?)?);
    assert!(!was_read(psql.id())?);
    Ok(())
}

/// Checks that a gate which cannot read replies says so, parks no request, and still sheds.
fn works_blind(lab: &Lab, options: &GateOptions, reason: &str) -> Result<()> {
    let gate = lab.gate_with(&GateOptions { limit: Some(4), ..options.clone() })?;
    let pool = Pool::looping(lab, 32, lab.cpu_query(ms(5)))?;
    gate.wait_until("requests are counted", |status| status.unreadable_requests >= 300)?;
    pool.stop()?;
    let status = gate.status()?;
    assert_eq!(status.parked_requests, 0);
    assert!(status.unreadable_share > 0.5, "{status:?}");
    assert!(status.unreadable_reason.as_ref().is_some_and(|it| it.contains(reason)), "{status:?}");

    let clients = storm(lab, &gate)?.stop()?.total();
    assert_eq!(clients.errors, [].into());
    assert!(clients.answered > 0 && clients.refused() > 0);
    Ok(())
}

#[test]
fn a_daemon_that_may_not_probe_works_blind() -> Result<()> {
    let wrapper = ["setpriv", "--bounding-set=-sys_admin,-checkpoint_restore", "--inh-caps=-all"];
    let options = GateOptions { wrapper: wrapper.map(String::from).into(), ..Default::default() };
    works_blind(&Lab::encrypted(Version::Tls13)?, &options, "CAP_SYS_ADMIN")
}

#[test]
fn a_server_with_an_unknown_library_is_gated_blind() -> Result<()> {
    let mut lab = Lab::encrypted(Version::Tls12)?;
    let library = lab.database.libssl()?;
    let disguised = library.with_file_name("libother.so");
    fs::rename(&library, &disguised)?;
    symlink(disguised, library)?;
    lab.database.restart()?;
    works_blind(&lab, &GateOptions::default(), "libssl")
}
