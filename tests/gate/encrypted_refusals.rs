//! A shed client that requires TLS hears why inside TLS, or else gets a reset.

use std::process::Command;

use anyhow::Result;
use lab::{
    Lab,
    client::{RESET, RunningLoad, Session},
    drivers,
    gate::{Gate, GateOptions},
    process::{Process, Signal},
    wait,
    wire::{
        postgres::Target,
        tls::{Tls, Version},
    },
};

use crate::support::{
    ADVICE, ALIVE, REFUSAL, cancel_sleepers_in_a_storm, during_overload, exit_codes, fatal_refusal,
    plaintext_storm, psql_complaint, real_certificate, storm, verifying,
};

const VERSIONS: [Version; 2] = [Version::Tls12, Version::Tls13];

/// Why a client with no password cannot log in.
fn complaint(lab: &Lab, tls: &Tls) -> Option<String> {
    let target = Target { tls: Some(tls.clone()), password: None, ..lab.target() };
    Session::open(&lab.clients, target).err().map(|error| error.to_string())
}

/// The refusal is heard only if no password is asked for first.
fn hears_the_refusal(lab: &Lab, tls: &Tls) -> Result<()> {
    wait::until("the refusal is heard", || Ok(complaint(lab, tls) == Some(fatal_refusal())))
}

#[test]
fn the_message_comes_with_no_request_for_a_password() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let _shedding = stormed(&lab, &GateOptions::default())?;
    VERSIONS.into_iter().try_for_each(|version| hears_the_refusal(&lab, &Tls::negotiated(version)))
}

#[test]
fn direct_tls_hears_the_message() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let _shedding = stormed(&lab, &GateOptions::default())?;
    VERSIONS.into_iter().try_for_each(|it| hears_the_refusal(&lab, &Tls::direct(it, "postgresql")))
}

#[test]
fn tls_is_declined_for_a_server_that_declines_it() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let tls = Tls::negotiated(Version::Tls13);
    // The gate learns from the server's own answer.
    let declined = complaint(&lab, &tls);
    assert_eq!(declined.as_deref(), Some("the server answered N to TLS"));
    let _storm = storm(&lab, &gate)?;
    // Most new connections are shed, so it is all but certain that some of these are.
    during_overload(&gate, || {
        (0..12).for_each(|_| assert_eq!(complaint(&lab, &tls), declined));
        Ok(())
    })
}

/// Checks that psql shows the refusal and `pg_isready` a live server, both adjusted by `adjust`.
fn libpq_is_told_the_truth(
    lab: &Lab,
    options: &GateOptions,
    adjust: impl Fn(&mut Command) -> Result<&mut Command>,
) -> Result<()> {
    let (_storm, gate) = stormed(lab, options)?;
    let complaint = psql_complaint(adjust(&mut lab.tool("psql"))?)?;
    assert!(complaint.contains(REFUSAL), "{complaint}");
    during_overload(&gate, || {
        let mut probe = lab.tool("pg_isready");
        assert_eq!(exit_codes(lab, adjust(probe.arg("--timeout=20"))?)?, [ALIVE; 4]);
        Ok(())
    })
}

#[test]
fn pg_isready_that_requires_tls_sees_a_live_server() -> Result<()> {
    libpq_is_told_the_truth(&Lab::encrypted(Version::Tls12)?, &GateOptions::default(), |it| Ok(it))
}

#[test]
fn pg_isready_that_verifies_sees_a_live_server_if_the_gate_has_its_certificate() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let options = GateOptions { settings: real_certificate(&lab)?, ..GateOptions::default() };
    libpq_is_told_the_truth(&lab, &options, |command| verifying(&lab, command))
}

#[test]
fn a_client_that_rejects_the_throw_away_certificate_gets_resets() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls12)?;
    let (_storm, mut gate) = stormed(&lab, &GateOptions::default())?;
    let complain = || psql_complaint(verifying(&lab, &mut lab.tool("psql"))?);
    let first = complain()?;
    assert!(first.contains("certificate verify failed"), "{first}");
    gate.daemon.wait_for_log(ADVICE)?;

    let before = gate.status()?.shed_by_reset;
    for _ in 0..5 {
        let later = complain()?;
        assert!(!later.contains("certificate"), "{later}");
    }
    gate.wait_until("the resets are counted", |status| status.shed_by_reset >= before + 5)?;
    assert_eq!(gate.daemon.log().matches(ADVICE).count(), 1);
    Ok(())
}

#[test]
fn an_encrypted_cancel_request_is_forwarded() -> Result<()> {
    cancel_sleepers_in_a_storm(&Lab::encrypted(Version::Tls13)?)
}

#[test]
fn asyncpg_cancels_its_queries_from_the_address_of_an_encrypted_storm() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let gate = lab.gate()?;
    let mut asyncpg = drivers::python(&lab, "with_asyncpg_timeouts.py");
    let mut asyncpg = Process::start(&mut asyncpg, lab.dir())?;
    asyncpg.wait_for_log("ready")?;
    let _storm = storm(&lab, &gate)?;
    gate.wait_until("prompt handshakes have run out", |status| status.shed >= 400)?;
    asyncpg.signal(Signal::SIGUSR1)?;
    assert_eq!(asyncpg.finish()?.matches("cancelled").count(), 12);
    assert!(gate.status()?.cancels_forwarded > 0);
    Ok(())
}

#[test]
fn a_flood_of_handshakes_gets_resets_while_grants_go_on() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    // An RSA signature takes as long as several whole handshakes with the throw-away key.
    let settings = real_certificate(&lab)?;
    let gate = lab.gate_with_settings(&settings)?;
    let flood = storm(&lab, &gate)?;
    gate.wait_until("handshakes run out", |status| status.shed_by_reset >= 50)?;
    let before = flood.so_far().total().answered;
    wait::until("more are answered", || Ok(flood.so_far().total().answered >= before + 20))?;

    let clients = flood.stop()?.total();
    assert_eq!(clients.errors, [].into());
    assert_eq!(Vec::from_iter(clients.refusals.keys()), [&fatal_refusal(), RESET]);
    let status = gate.wait_until_idle()?;
    assert_eq!((status.shed, status.shed_by_reset), (clients.refused(), clients.refusals[RESET]));
    assert_eq!((status.fail_open, status.breaker), (0, None));
    Ok(())
}

/// A gate that is shedding, and has all of its time for handshakes left.
fn stormed(lab: &Lab, options: &GateOptions) -> Result<(RunningLoad, Gate)> {
    let gate = lab.gate_with(options)?;
    Ok((plaintext_storm(lab, &gate)?, gate))
}
