//! A client that prefers TLS, as most do by default, never ends up without it.

use std::{fs, process::Command};

use anyhow::Result;
use lab::{
    Lab, client::Session, drivers::Driver, process::Process, wait, wire::postgres::Target,
    wire::tls::Version,
};

use crate::support::{
    ALIVE, REFUSAL, during_overload, exit_codes, fatal_refusal, psql_complaint, storm,
};

/// The server logs each login, and whether it is encrypted.
fn lab() -> Result<Lab> {
    let mut lab = Lab::encrypted(Version::Tls13)?;
    lab.database.restart_with_settings("log_connections = on")?;
    Ok(lab)
}

fn by_default(command: &mut Command) -> &mut Command {
    command.env_remove("PGSSLMODE")
}

/// Whether they were let in or not.
#[track_caller]
fn assert_no_plaintext_logins(lab: &Lab) {
    let log = lab.database.log();
    let logins = Vec::from_iter(log.lines().filter(|line| line.contains("connection authorized")));
    assert!(!logins.is_empty());
    assert_eq!(logins.iter().find(|login| !login.contains("SSL enabled")), None);
    assert_eq!(log.lines().find(|line| line.contains("no encryption")), None);
}

/// Some forty attempts of libpq's are refused, from the address of a storm that needs handshakes.
fn drivers_keep_to_tls(lab: &Lab, drivers: &[Driver]) -> Result<()> {
    let gate = lab.gate()?;
    let start = |driver: &Driver| Process::start(by_default(&mut driver.command(lab)), lab.dir());
    let mut applications = drivers.iter().map(start).collect::<Result<Vec<_>>>()?;
    applications.iter_mut().try_for_each(|application| application.wait_for_log(": ok"))?;
    let storm = storm(lab, &gate)?;
    applications.iter_mut().try_for_each(|application| application.wait_for_log(REFUSAL))?;

    let psql = || Process::start(by_default(&mut Driver::Psql.command(lab)), lab.dir());
    let loops = (0..8).map(|_| psql()).collect::<Result<Vec<_>>>()?;
    wait::until("libpq has often been refused", || {
        Ok(loops.iter().map(|it| it.log().matches(REFUSAL).count()).sum::<usize>() >= 40)
    })?;
    let mut probe = lab.tool("pg_isready");
    assert_eq!(exit_codes(lab, by_default(probe.arg("--timeout=20")))?, [ALIVE; 4]);
    storm.stop()?;
    assert_no_plaintext_logins(lab);
    Ok(())
}

#[test]
fn no_driver_falls_back_to_plaintext() -> Result<()> {
    drivers_keep_to_tls(&lab()?, &Driver::OF_POSTGRES)
}

#[test]
fn hostssl_rules_reject_nobody() -> Result<()> {
    let mut lab = lab()?;
    let rules = lab.ask("SHOW hba_file")?.concat();
    fs::write(&rules, fs::read_to_string(&rules)?.replace("host ", "hostssl "))?;
    lab.database.restart()?;
    drivers_keep_to_tls(&lab, &[Driver::Asyncpg])
}

#[test]
fn libpq_does_not_fall_back_on_a_standby() -> Result<()> {
    let mut lab = lab()?;
    let _primary = lab.add_primary()?;
    drivers_keep_to_tls(&lab, &[])
}

/// With a root certificate in its home, libpq verifies even by default.
#[test]
fn libpq_that_rejects_the_throw_away_certificate_is_cut_off_in_plaintext() -> Result<()> {
    let lab = lab()?;
    let gate = lab.gate()?;
    let storm = storm(&lab, &gate)?;
    let mut psql = lab.tool("psql");
    by_default(&mut psql).env("PGSSLROOTCERT", &lab.database.certificates()?.authority);
    // The rejection makes resets of all the address's refusals, so the retry may be the only one.
    assert!(psql_complaint(&mut psql)?.contains("certificate verify failed"));
    storm.stop()?;
    let plaintext = Target { tls: None, ..lab.target() };
    assert!(Session::open(&lab.clients, plaintext.clone()).is_err());
    assert_no_plaintext_logins(&lab);
    wait::until("plaintext is let in again", || {
        Ok(Session::open(&lab.clients, plaintext.clone()).is_ok())
    })
}

/// As pgx does, whatever the error.
#[test]
fn a_retry_in_plaintext_is_cut_off_and_other_logins_are_not() -> Result<()> {
    let lab = lab()?;
    let gate = lab.gate()?;
    let storm = storm(&lab, &gate)?;
    let log_in = |target| Session::open(&lab.clients, target).err().map(|it| it.to_string());
    let plaintext = Target { tls: None, ..lab.target() };
    wait::until("a retry is admitted, and then cut off", || {
        Ok(log_in(plaintext.clone()).expect("a plaintext session") != fatal_refusal())
    })?;
    assert_no_plaintext_logins(&lab);
    let other = Target { database: "template1".into(), ..plaintext };
    during_overload(&gate, || {
        wait::until("another login is let in", || Ok(log_in(other.clone()).is_none()))
    })?;
    storm.stop().map(drop)
}
