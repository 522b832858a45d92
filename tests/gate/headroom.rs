//! The server's own limit on connections: its last few are kept for those who come back for them.

use anyhow::{Context, Result};
use lab::{
    Lab,
    client::{Arrivals, Load, RunningLoad, Session},
    gate::Gate,
    hosts::Guest,
    process::Run,
    services::Kind,
    wait::{self, HANG},
    wire::{
        postgres::{Request, Target},
        tls::Version,
    },
};

use crate::support::{assert_all_answered, burst};

const REFUSAL: &str = "dbweir: the server's last connections are kept for other clients";
const LIMIT: usize = 30;
/// PostgreSQL keeps three for superusers.
const USABLE: usize = LIMIT - 3;

fn small(mut lab: Lab) -> Result<Lab> {
    lab.database.restart_with_settings(&format!("max_connections = {LIMIT}"))?;
    Ok(lab)
}

fn wait_for_count(gate: &Gate, in_use: usize, limit: usize) -> Result<()> {
    let expected = (Some(in_use), Some(limit));
    let what = format!("{in_use} of {limit} connections are in use");
    gate.wait_until(&what, |it| (it.connections.in_use, it.connections.limit) == expected).map(drop)
}

/// One at a time, so that two connections are always enough. Returns once they are the usual.
fn visit(lab: &Lab) -> Result<RunningLoad> {
    let arrivals = Arrivals::Even { clients: 5 * HANG.as_secs() as u32, span: HANG };
    let visits = Load::patient(arrivals, "SELECT 1".into()).start(&lab.clients, lab.destination());
    let_in(&visits, 4)?;
    Ok(visits)
}

fn let_in(visits: &RunningLoad, more: usize) -> Result<()> {
    let done = || visits.so_far().total().offered;
    let before = done();
    wait::until("more visitors have come", || Ok(done() >= before + more))
}

/// Connections that never end, 40 a second.
fn leak(lab: &mut Lab, from: &mut Guest, sleep: &str) -> RunningLoad {
    let load = Load::patient(Arrivals::steady(40.0, HANG), sleep.into());
    lab.as_guest(from, |lab| load.start(&lab.clients, lab.destination()))
}

fn visitors_get_in(mut lab: Lab, sleep: &str, refusal: &str) -> Result<()> {
    let mut hog = lab.guest()?;
    let address = lab.as_guest(&mut hog, Lab::client_address).to_string();
    let gate = lab.gate()?;
    gate.wait_until("the limit is known", |it| it.connections.limit.is_some())?;
    let visits = visit(&lab)?;
    let leak = leak(&mut lab, &mut hog, sleep);
    let episode = gate.wait_for_episode("connections")?;
    let_in(&visits, 3)?;

    assert_eq!(episode["suspects"][0]["name"], address, "{episode:#}");
    let text = gate.command("why")?.run()?;
    println!("{text}{}", gate.command("status")?.run()?);
    assert!(text.contains(&format!("cause      address {address} held")), "{text}");
    wait::until("the leak has been refused", || {
        let counted = gate.metrics()?.sum("dbweir_shed_for_headroom_total")?;
        Ok(counted > 0.0 && leak.so_far().total().refused() > 0)
    })?;
    gate.wait_until("one is still free", |it| it.connections.in_use < it.connections.limit)?;
    assert_all_answered(&visits.stop()?.total());
    assert_eq!(Vec::from_iter(leak.so_far().total().refusals.keys()), [refusal]);
    Ok(())
}

#[test]
fn visitors_get_in_beside_a_leak_which_is_told_why_under_tls() -> Result<()> {
    let lab = small(Lab::encrypted(Version::Tls13)?)?;
    visitors_get_in(lab, "SELECT pg_sleep(600)", &format!("FATAL 53300: {REFUSAL}"))
}

#[test]
fn visitors_get_in_beside_a_leak_on_mariadb() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    lab.ask(&format!("SET GLOBAL max_connections = {LIMIT}"))?;
    visitors_get_in(
        lab,
        "SELECT SLEEP(600)",
        &format!("ERROR 1040: Too many connections ({REFUSAL})"),
    )
}

#[test]
fn the_count_is_the_servers_own_and_follows_a_restart() -> Result<()> {
    let mut lab = small(Lab::start()?)?;
    let mut old = (0..5).map(|_| lab.connect()).collect::<Result<Vec<_>>>()?;
    let local = [(); 2].map(|()| Session::open(&lab.clients, lab.local_target()));
    // It has a limit of its own.
    let _replica = lab.receive_wal()?;
    let gate = lab.gate()?;
    wait_for_count(&gate, 7, USABLE)?;

    // A backend that sleeps does not notice that its client has gone.
    let mut gone = lab.connect()?;
    gone.send(&[Request::Simple("SELECT pg_sleep(600)")])?;
    let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    wait::until("it sleeps", || Ok(old[0].value(sleepers)? == "1"))?;
    gone.reset()?;
    old.truncate(1);
    drop(local);
    wait_for_count(&gate, 2, USABLE)?;
    assert_eq!(gate.metrics()?.sum("dbweir_connections")?, 2.0);

    lab.database
        .restart_with_settings("max_connections = 50\nsuperuser_reserved_connections = 5")?;
    let _new = lab.connect()?;
    wait::until("the new limit is known", || {
        Ok(gate.status().is_ok_and(|it| it.connections.limit == Some(45)))
    })?;
    gate.set("max_connections=20")?;
    wait_for_count(&gate, 1, 20)
}

#[test]
fn a_lone_client_pools_that_just_fit_and_a_rolling_deploy_are_all_admitted() -> Result<()> {
    let mut lab = small(Lab::start()?)?;
    let [mut old, mut new] = [lab.guest()?, lab.guest()?];
    let gate = lab.gate()?;
    wait_for_count(&gate, 0, USABLE)?;
    let open = |lab: &Lab, count| (0..count).map(|_| lab.connect()).collect::<Result<Vec<_>>>();
    let mut pool = open(&lab, LIMIT)?;
    pool.truncate(8);
    wait_for_count(&gate, 8, USABLE)?;
    let (mut olds, mut news) = (lab.as_guest(&mut old, |lab| open(lab, LIMIT - 8))?, Vec::new());
    while olds.pop().is_some() {
        wait_for_count(&gate, LIMIT - 1, USABLE)?;
        news.push(lab.as_guest(&mut new, Lab::connect)?);
        wait_for_count(&gate, LIMIT, USABLE)?;
    }
    assert_eq!(gate.status()?.shed, 0);
    Ok(())
}

#[test]
fn an_observing_gate_refuses_nobody_and_says_that_it_is_not_helping() -> Result<()> {
    let mut lab = small(Lab::start()?)?;
    let mut hog = lab.guest()?;
    let gate = lab.gate_with_settings("mode = \"observe\"")?;
    let _visits = visit(&lab)?;
    let _leak = leak(&mut lab, &mut hog, "SELECT pg_sleep(600)");
    assert_eq!(gate.wait_for_episode("connections")?["commands"][0], "dbweir set mode=enforce");
    let status = gate.wait_until("it owns up", |it| it.summary.contains("no connections left"))?;
    assert_eq!((status.shed, status.connections.refused), (0, 0));
    let metrics = gate.metrics()?;
    let mut reasons = metrics.series("dbweir_unhelped");
    let (reason, _) = reasons.find(|&(_, value)| value == 1.0).context("it claims to help")?;
    assert!(reason.contains("connections_used_up"), "{reason}");
    Ok(())
}

#[test]
fn why_names_the_blocker_behind_a_lock_and_none_of_its_values() -> Result<()> {
    let mut lab = small(Lab::start()?)?;
    let mut hog = lab.guest()?;
    lab.ask("CREATE TABLE orders (note text)")?;
    lab.ask("CREATE DATABASE elsewhere")?;
    // It is older, but in another database. All of these are older than the daemon.
    let mut decoy =
        Session::open(&lab.clients, Target { database: "elsewhere".into(), ..lab.target() })?;
    decoy.query("BEGIN; SELECT 1")?;
    let mut blocker = lab.connect()?;
    let pid = blocker.value("SET application_name = migration; SELECT pg_backend_pid()")?;
    let pid: u32 = pid.parse()?;
    blocker.query("BEGIN; LOCK TABLE orders")?;
    blocker.query("UPDATE orders SET note = 'hush'")?;
    let gate = lab.gate()?;
    let pileup = || anyhow::Ok(Some(gate.why()?["pileups"][0].clone()).filter(|it| !it.is_null()));
    assert_eq!(pileup()?, None);

    let _pool = burst(&lab, 5, "SELECT * FROM orders".into());
    let found =
        wait::until_some(
            "five sessions pile up",
            || Ok(pileup()?.filter(|it| it["waiting"] == 5)),
        )?;
    let (named, text) = (&found["blocker"], gate.command("why")?.run()?);
    println!("{text}");
    assert!(named["pid"] == pid && named["idle"] == true, "{found:#}");
    assert_eq!(named["statement"], "UPDATE orders SET note = ?");
    assert_eq!(named["address"], lab.client_address().to_string());
    assert!(text.contains(&format!("PID {pid},")) && text.contains("\"migration\""), "{text}");

    // The server keeps only its start, which ends within the string.
    blocker.query(&format!("DELETE FROM orders WHERE note = '{}'", "hush ".repeat(500)))?;
    wait::until("its next statement is shown", || Ok(gate.why()?.to_string().contains("DELETE")))?;
    let _leak = leak(&mut lab, &mut hog, "SELECT * FROM orders");
    assert_eq!(gate.wait_for_episode("connections")?["pileup"]["blocker"]["pid"], pid);
    assert!(!gate.why()?.to_string().contains("hush"));
    // The gate has left it alone.
    blocker.query("COMMIT")?;
    wait::until("the pile-up is gone", || Ok(pileup()?.is_none()))
}
