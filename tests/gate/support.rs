//! The loads and checks that several topics use.

use std::{fs, process::Command, time::Duration};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load, Pool, RunningLoad, Session, Summary},
    gate::{Gate, GateOptions, Status, binary},
    process::{Process, describe},
    wait::{self, HANG},
    wire::{
        Destination,
        postgres::{Request, Target},
    },
};

pub const REFUSAL: &str = "dbweir: the server is overloaded, try again later";

/// What the log tells the operator when a client rejects the throw-away certificate.
pub const ADVICE: &str = "set tls_cert and tls_key";

/// The exit code of `pg_isready`.
pub const ALIVE: Option<i32> = Some(0);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// [`REFUSAL`], as the lab's PostgreSQL clients report it.
pub fn fatal_refusal() -> String {
    format!("FATAL 53300: {REFUSAL}")
}

pub fn failed_open(status: &Status, reason: &str) -> usize {
    status.fail_open_by_reason[reason]
}

pub fn one_slot_and(settings: String) -> GateOptions {
    GateOptions { limit: Some(1), settings, ..GateOptions::default() }
}

pub fn gate_with_one_slot(lab: &Lab) -> Result<Gate> {
    lab.gate_with(&one_slot_and(String::new()))
}

/// Only under a fixed limit does every request wait its turn.
pub fn pacing() -> GateOptions {
    GateOptions { limit: Some(2), ..GateOptions::default() }
}

pub fn pacing_gate(lab: &Lab) -> Result<Gate> {
    lab.gate_with(&pacing())
}

/// The settings that give the gate the database's own certificate.
pub fn real_certificate(lab: &Lab) -> Result<String> {
    let files = lab.database.certificates()?;
    Ok(format!("tls_cert = {:?}\ntls_key = {:?}", files.server, files.server_key))
}

/// A wrapper that runs `script` first, in a mount namespace that only the daemon has.
pub fn with_own_mounts(script: &str) -> Vec<String> {
    let script = format!("{script} && exec \"$@\"");
    ["unshare", "--mount", "--propagation=private", "sh", "-c", &script, "sh"]
        .map(String::from)
        .into()
}

/// Runs a copy, since the build directory may be out of that user's reach.
pub fn unprivileged_dbweir(lab: &Lab) -> Result<Command> {
    let copy = lab.dir().join("dbweir");
    fs::copy(binary()?, &copy)?;
    lab.server.unprivileged(copy)
}

/// Clients that connect all at once, and never give up.
pub fn burst(lab: &Lab, clients: usize, query: String) -> RunningLoad {
    Load::patient(Arrivals::Burst(clients), query).start(&lab.clients, lab.destination())
}

/// About eight times the capacity, from clients that never give up. Returns once the gate sheds.
pub fn storm(lab: &Lab, gate: &Gate) -> Result<RunningLoad> {
    storm_at(lab, gate, lab.destination())
}

/// A storm that leaves the gate's time for handshakes to the client under test.
pub fn plaintext_storm(lab: &Lab, gate: &Gate) -> Result<RunningLoad> {
    storm_at(lab, gate, Target { tls: None, ..lab.target() }.into())
}

fn storm_at(lab: &Lab, gate: &Gate, destination: Destination) -> Result<RunningLoad> {
    // Beyond 600 refusals a second the kernel rejects. This leaves room for the rush that follows
    // when the clients have been held up.
    const PER_SECOND: f64 = 400.0;
    let before = gate.status()?.shed;
    let load = Load::patient(Arrivals::steady(PER_SECOND, HANG), lab.cpu_query(ms(20)));
    let storm = load.start(&lab.clients, destination);
    gate.wait_until("the gate sheds", |status| status.overloaded && status.shed >= before + 100)?;
    Ok(storm)
}

/// Repeats `check`, which must pass each time, until the gate has shed from its start to its end.
/// A storm that is held up for a moment ends the overload, and then has to begin it anew.
pub fn during_overload(gate: &Gate, mut check: impl FnMut() -> Result<()>) -> Result<()> {
    wait::until("a check falls within an overload", || {
        let before = gate.wait_until("the gate sheds", |status| status.overloaded)?.shed;
        check()?;
        let after = gate.status()?;
        Ok(after.overloaded && after.shed > before)
    })
}

/// Storms the gate, and checks that every client was answered or told why not.
pub fn weather_a_storm(lab: &Lab, gate: &Gate) -> Result<Summary> {
    weather_with_refusal(lab, gate, &fatal_refusal(), || Ok(()))
}

/// Like [`weather_a_storm`], for any protocol, and with something to do at its height.
pub fn weather_with_refusal(
    lab: &Lab,
    gate: &Gate,
    refusal: &str,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<Summary> {
    let storm = storm(lab, gate)?;
    meanwhile()?;
    let clients = storm.stop()?.total();
    assert_eq!(clients.errors, [].into());
    assert_eq!(Vec::from_iter(clients.refusals.keys()), [refusal]);
    assert!(clients.answered > 0);
    Ok(clients)
}

#[track_caller]
pub fn assert_all_answered(clients: &Summary) {
    assert_eq!(clients.refusals, [].into());
    assert_eq!(clients.errors, [].into());
    assert!(clients.offered > 0);
    assert_eq!(clients.answered, clients.offered);
}

/// Enough busy connections to congest the CPU. Returns once a [`pacing`] gate parks their requests.
pub fn busy_pool(lab: &Lab, gate: &Gate) -> Result<Pool> {
    let pool = Pool::looping(lab, 32, lab.cpu_query(ms(5)))?;
    gate.wait_until("requests wait", |status| status.waiting_requests >= 8)?;
    Ok(pool)
}

/// Checks that the gate goes on parking requests, and has found no reason to stop.
pub fn keeps_parking(gate: &Gate) -> Result<()> {
    let before = gate.status()?.parked_requests;
    let status = gate.wait_until("more requests have been parked", |status| {
        status.parked_requests >= before + 100 || status.breaker.is_some()
    })?;
    assert_eq!(status.breaker, None);
    Ok(())
}

/// Makes a client check the server's certificate and address.
pub fn verifying<'c>(lab: &Lab, command: &'c mut Command) -> Result<&'c mut Command> {
    let authority = &lab.database.certificates()?.authority;
    Ok(command.env("PGSSLMODE", "verify-full").env("PGSSLROOTCERT", authority))
}

/// Runs psql until it is turned away, and returns what it then says.
pub fn psql_complaint(psql: &mut Command) -> Result<String> {
    complaint(psql.args(["--no-psqlrc", "--command=SELECT 1"]))
}

/// Runs a client until it fails, and returns all that it then writes.
pub fn complaint(client: &mut Command) -> Result<String> {
    let refused = wait::until_some(&format!("`{}` is refused", describe(client)), || {
        Ok(Some(client.output()?).filter(|output| !output.status.success()))
    })?;
    Ok(String::from_utf8([refused.stdout, refused.stderr].concat())?)
}

/// Runs a probe several times at once, since any one might be granted rather than shed.
pub fn exit_codes(lab: &Lab, probe: &mut Command) -> Result<[Option<i32>; 4]> {
    let probes = [(); 4].map(|()| Process::start(probe, lab.dir()));
    let mut codes = [None; 4];
    for (code, probe) in codes.iter_mut().zip(probes) {
        *code = probe?.wait()?.code();
    }
    Ok(codes)
}

#[track_caller]
pub fn assert_cancelled(session: &mut Session) {
    let error = session.reply().expect_err("the query ran to its end").to_string();
    assert!(error.starts_with("ERROR 57014"), "{error}");
}

/// The CancelRequests are encrypted if the sessions are.
pub fn cancel_sleepers_in_a_storm(lab: &Lab) -> Result<()> {
    let gate = lab.gate()?;
    // Most new connections are shed, so it is all but certain that some of these cancels are.
    let mut sleepers = (0..12).map(|_| lab.connect()).collect::<Result<Vec<_>>>()?;
    for sleeper in &mut sleepers {
        sleeper.send(&[Request::Simple("SELECT pg_sleep(600)")])?;
    }
    let storm = plaintext_storm(lab, &gate)?;
    for sleeper in &mut sleepers {
        sleeper.cancel_with(lab.target().tls)?;
        assert_cancelled(sleeper);
    }
    assert!(gate.status()?.cancels_forwarded > 0);
    assert_eq!(storm.stop()?.total().errors, [].into());
    Ok(())
}
