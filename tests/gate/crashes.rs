//! A daemon that is killed, hung or stopped costs delay, never a connection or a byte.

use std::{fs, process::Command, thread};

use anyhow::Result;
use lab::{
    Lab,
    client::{Pool, Step},
    drivers::PYTHON,
    gate::Gate,
    pgbench,
    process::{Process, Signal},
    wait,
    wire::tls::Version,
};

use crate::support::{
    assert_all_answered, burst, busy_pool, failed_open, gate_with_one_slot, ms, pacing_gate,
    weather_a_storm,
};

const ACCOUNTS: u32 = 1000;

fn strike(gate: &mut Gate, signal: Signal) -> Result<()> {
    gate.daemon.signal(signal)?;
    if signal == Signal::SIGTERM {
        gate.daemon.finish()?;
    }
    Ok(())
}

fn parked_logins_are_served(signal: Signal) -> Result<()> {
    let lab = Lab::start()?;
    let mut gate = gate_with_one_slot(&lab)?;
    let logins = burst(&lab, 30, lab.cpu_query(ms(30)));
    gate.wait_until("logins wait", |status| status.waiting_connections >= 10)?;
    strike(&mut gate, signal)?;
    assert_all_answered(&logins.finish()?.total());
    Ok(())
}

/// Each turn moves money between two accounts, and writes it in a ledger.
fn transfers(lab: &Lab) -> Result<Pool> {
    lab.connect()?.query(&format!(
        "CREATE TABLE accounts (id int PRIMARY KEY, balance int);
         INSERT INTO accounts SELECT generate_series(1, {ACCOUNTS}), 0;
         CREATE TABLE ledger (payer int, payee int, amount int)"
    ))?;
    let work = lab.cpu_query(ms(5));
    Pool::start(lab, 32, move |rng| {
        // Rows are locked in rising order, so there is no deadlock.
        let payer = rng.u32(1..ACCOUNTS);
        let (payee, amount) = (rng.u32(payer + 1..=ACCOUNTS), rng.u32(1..100));
        // The first request is the one that gets parked, so it is the one that must not repeat.
        let statements = [
            format!("BEGIN; INSERT INTO ledger VALUES ({payer}, {payee}, {amount})"),
            work.clone(),
            format!("UPDATE accounts SET balance = balance - {amount} WHERE id = {payer}"),
            format!("UPDATE accounts SET balance = balance + {amount} WHERE id = {payee}"),
            "COMMIT".into(),
        ];
        statements.map(Step::Query).into()
    })
}

fn parked_requests_run_exactly_once(signal: Signal) -> Result<()> {
    let lab = Lab::start()?;
    let mut gate = pacing_gate(&lab)?;
    let pool = transfers(&lab)?;
    gate.wait_until("requests wait, and others have been replayed", |status| {
        status.waiting_requests >= 8 && status.parked_requests >= 100
    })?;
    strike(&mut gate, signal)?;
    let committed = pool.stop()?.count();

    let mut auditor = lab.connect()?;
    assert_eq!(auditor.value("SELECT count(*) FROM ledger")?, committed.to_string());
    let wrong = auditor.query(
        "SELECT id FROM accounts WHERE balance <>
           (SELECT coalesce(sum(amount), 0) FROM ledger WHERE payee = id) -
           (SELECT coalesce(sum(amount), 0) FROM ledger WHERE payer = id)",
    )?;
    assert!(wrong.is_empty(), "these accounts differ from the ledger: {wrong:?}");
    Ok(())
}

fn encrypted_tpcb_adds_up(version: Version, signal: Signal) -> Result<()> {
    let lab = Lab::encrypted(version)?;
    pgbench::initialize(&lab, 4)?;
    let mut gate = pacing_gate(&lab)?;
    let mut tpcb =
        Process::start(lab.tool("pgbench").args(["--client=64", "--time=600"]), lab.dir())?;
    gate.wait_until("requests wait, and others have been replayed", |status| {
        status.waiting_requests >= 8 && status.parked_requests >= 300
    })?;
    strike(&mut gate, signal)?;
    // pgbench takes this to mean that its time is up, and finishes what it has begun.
    tpcb.signal(Signal::SIGALRM)?;
    let report = tpcb.finish()?;

    let mut auditor = lab.connect()?;
    let committed = auditor.value("SELECT count(*) FROM pgbench_history")?;
    assert!(
        report.contains(&format!("actually processed: {committed}\n")),
        "{committed}: {report}"
    );
    let totals = auditor.query(
        "SELECT sum(delta) FROM pgbench_history UNION SELECT sum(abalance) FROM pgbench_accounts
         UNION SELECT sum(tbalance) FROM pgbench_tellers
         UNION SELECT sum(bbalance) FROM pgbench_branches",
    )?;
    assert_eq!(totals.len(), 1, "the totals differ: {totals:?}");
    Ok(())
}

#[test]
fn sigkill_with_logins_parked() -> Result<()> {
    parked_logins_are_served(Signal::SIGKILL)
}

#[test]
fn sigstop_with_logins_parked() -> Result<()> {
    parked_logins_are_served(Signal::SIGSTOP)
}

#[test]
fn sigterm_with_logins_parked() -> Result<()> {
    parked_logins_are_served(Signal::SIGTERM)
}

#[test]
fn sigkill_with_requests_parked() -> Result<()> {
    parked_requests_run_exactly_once(Signal::SIGKILL)
}

#[test]
fn sigstop_with_requests_parked() -> Result<()> {
    parked_requests_run_exactly_once(Signal::SIGSTOP)
}

#[test]
fn sigterm_with_requests_parked() -> Result<()> {
    parked_requests_run_exactly_once(Signal::SIGTERM)
}

#[test]
fn sigkill_with_encrypted_requests_parked() -> Result<()> {
    encrypted_tpcb_adds_up(Version::Tls13, Signal::SIGKILL)
}

#[test]
fn sigstop_with_encrypted_requests_parked() -> Result<()> {
    encrypted_tpcb_adds_up(Version::Tls12, Signal::SIGSTOP)
}

#[test]
fn sigterm_with_encrypted_requests_parked() -> Result<()> {
    encrypted_tpcb_adds_up(Version::Tls13, Signal::SIGTERM)
}

#[test]
fn a_daemon_that_wakes_up_takes_over_again() -> Result<()> {
    let lab = Lab::start()?;
    let mut gate = pacing_gate(&lab)?;
    let pool = busy_pool(&lab, &gate)?;
    gate.daemon.signal(Signal::SIGSTOP)?;
    pool.stop()?;
    gate.daemon.signal(Signal::SIGCONT)?;
    gate.wait_until("passing is counted as failing open", |status| status.fail_open > 0)?;
    gate.wait_until_idle()?;
    busy_pool(&lab, &gate)?.stop()?;
    Ok(())
}

#[test]
fn a_new_daemon_follows_a_killed_one() -> Result<()> {
    let lab = Lab::start()?;
    let mut killed = pacing_gate(&lab)?;
    let pool = busy_pool(&lab, &killed)?;
    killed.daemon.end(Signal::SIGKILL)?;
    // The old control socket is still there, and the pool's connections are older than this gate.
    pacing_gate(&lab)?
        .wait_until("requests are parked again", |status| status.parked_requests >= 50)?;
    pool.stop()?;
    Ok(())
}

/// The heartbeat stops, so that passing is counted and the service manager's watchdog notices.
#[test]
fn a_stuck_watch_thread_fails_open() -> Result<()> {
    const HOLD: &str = "import ctypes, sys, time
ptrace, thread = ctypes.CDLL(None).ptrace, int(sys.argv[1])
assert ptrace(0x4206, thread, 0, 0) == 0 and ptrace(0x4207, thread, 0, 0) == 0
time.sleep(60)";
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let threads = fs::read_dir(format!("/proc/{}/task", gate.daemon.id()))?.flatten();
    let is_watch =
        |it: &fs::DirEntry| fs::read(it.path().join("comm")).is_ok_and(|it| it == b"watch\n");
    let watch = threads.filter(is_watch).map(|thread| thread.file_name());
    thread::sleep(ms(300));
    let holder = Process::start(Command::new(PYTHON).args(["-c", HOLD]).args(watch), lab.dir())?;
    wait::until("passing is counted", || {
        lab.ask("SELECT 1")?;
        Ok(failed_open(&gate.status()?, "stale_heartbeat") > 0)
    })?;
    assert!(gate.status()?.summary.contains("stuck"));
    drop(holder);
    weather_a_storm(&lab, &gate).map(drop)
}
