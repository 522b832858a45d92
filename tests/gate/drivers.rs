//! What real drivers make of a refusal, under TLS and SCRAM. `docs/clients.md` rests on these.

use std::{collections::HashSet, process::Command};

use anyhow::{Context, Result};
use lab::{Lab, drivers::Driver, process::Process, wait, wire::tls::Version};

use crate::support::{ADVICE, REFUSAL, plaintext_storm, verifying};

struct Application {
    driver: Driver,
    process: Process,
}

impl Application {
    fn start(lab: &Lab, driver: Driver, command: &mut Command) -> Result<Self> {
        Ok(Self { driver, process: Process::start(command, lab.dir())? })
    }

    /// Waits until `holds` is true of the outcomes of each way of getting a connection.
    fn wait_until(&mut self, what: &str, holds: impl Fn(&[&str]) -> bool) -> Result<()> {
        wait::until(&format!("{:?} {what}", self.driver), || {
            self.process.check_running()?;
            let log = self.process.log();
            Ok(self.driver.ways().iter().all(|way| {
                let outcomes =
                    log.lines().filter_map(|it| it.strip_prefix(way)?.strip_prefix(": "));
                holds(&Vec::from_iter(outcomes))
            }))
        })
        .with_context(|| self.process.log())
    }

    fn wait_until_served(&mut self) -> Result<()> {
        self.wait_until("is served", |outcomes| outcomes.ends_with(&["ok"; 3]))
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        // For `--nocapture`, or a failure.
        let log = self.process.log();
        let mut seen = HashSet::new();
        log.lines().filter(|line| seen.insert(*line)).for_each(|line| eprintln!("{line}"));
    }
}

#[test]
fn each_shows_the_refusal_and_its_pool_recovers() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let gate = lab.gate()?;
    let start = |driver: Driver| Application::start(&lab, driver, &mut driver.command(&lab));
    let mut applications =
        Driver::OF_POSTGRES.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    applications.iter_mut().try_for_each(Application::wait_until_served)?;

    let storm = plaintext_storm(&lab, &gate)?;
    for application in &mut applications {
        application.wait_until("shows the refusal", |outcomes| {
            outcomes.iter().any(|outcome| outcome.contains(REFUSAL))
        })?;
    }
    storm.stop()?;
    applications.iter_mut().try_for_each(Application::wait_until_served)
}

#[test]
fn each_gets_resets_once_it_has_rejected_the_throw_away_certificate() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    for (driver, rejection, reset) in [
        (Driver::Psql, "certificate verify failed", "server closed the connection"),
        (Driver::Psycopg, "certificate verify failed", "server closed the connection"),
        (Driver::Asyncpg, "SSLCertVerificationError", "ConnectionResetError"),
        (Driver::Jdbc, "SSLHandshakeException", "Connection reset"),
        (Driver::NodePostgres, "self-signed certificate", "ECONNRESET"),
    ] {
        // They share an address, so each needs a gate that holds nothing against it yet.
        let mut gate = lab.gate()?;
        let mut application =
            Application::start(&lab, driver, verifying(&lab, &mut driver.command(&lab))?)?;
        application.wait_until("is served", |outcomes| outcomes.contains(&"ok"))?;
        let storm = plaintext_storm(&lab, &gate)?;
        application.process.wait_for_log(rejection)?;
        gate.daemon.wait_for_log(ADVICE)?;
        application.process.wait_for_log(reset)?;
        storm.stop()?;
    }
    Ok(())
}
