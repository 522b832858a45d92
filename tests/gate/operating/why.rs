//! `dbweir why` puts the true cause first, and `status` owns up when the gate is not helping.

use std::fs;

use anyhow::{Context, Result};
use lab::{
    Lab,
    client::{Arrivals, Load, RequestKind},
    gate::Gate,
    process::{Run, Signal},
    terminal::Terminal,
    wait::{self, HANG},
};
use serde_json::Value;

use super::{
    attached,
    incident::{
        DROP_INDEX, Shop, crash_and_restart, episodes, offer, page, pool_of, present_episode,
    },
    main_gate,
};
use crate::support::ms;

const OBSERVE: &str = "mode = \"observe\"";

#[track_caller]
fn assert_cause(gate: &Gate, episode: &Value, kind: &str, words: &str) -> Result<()> {
    let (cause, text) = (&episode["suspects"][0], gate.command("why")?.run()?);
    println!("{text}");
    assert!(cause["kind"] == kind && cause.to_string().contains(words), "{episode:#}");
    let name = cause["name"].as_str().context("the cause has no name")?;
    let line = text.lines().find(|line| line.starts_with("  cause")).unwrap_or_default();
    assert!(line.contains(kind) && line.contains(name), "{text}");
    Ok(())
}

fn log_entries(gate: &Gate) -> usize {
    gate.daemon.log().lines().filter(|line| line.contains("overloaded from")).count()
}

fn history(gate: &Gate) -> Result<String> {
    let path = gate.control_socket().with_added_extension("history");
    wait::until_some("the history is saved", || Ok(fs::read_to_string(&path).ok()))
}

#[test]
fn a_plan_flip_is_blamed_on_its_shape_even_after_a_crash() -> Result<()> {
    let (lab, config) = (Lab::start()?, main_gate(""));
    let (shop, gate) = Shop::open(&lab, &config)?;
    let unhelped = |gate: &Gate| gate.metrics()?.sum("dbweir_unhelped");
    assert_eq!((episodes(&gate)?.len(), unhelped(&gate)?), (0, 0.0));

    lab.ask(DROP_INDEX)?;
    assert_cause(&gate, &present_episode(&gate)?, "shape", "orders")?;
    gate.wait_until("the gate owns up", |it| {
        it.summary.contains("not helping") && it.summary.contains("refuse=statements")
    })?;
    wait::until("the metrics say so too", || Ok(unhelped(&gate)? == 1.0))?;

    history(&gate)?;
    drop(shop);
    let gate = crash_and_restart(&lab, gate, &config)?;
    let episode = episodes(&gate)?.pop().context("the episode is forgotten")?;
    assert_cause(&gate, &episode, "shape", "orders")?;
    assert!(episode["cut_short"] == true && log_entries(&gate) == 1, "{episode:#}");
    Ok(())
}

#[test]
fn a_flood_is_blamed_on_its_application_while_observing() -> Result<()> {
    let lab = Lab::start()?;
    // With only as many connections as the shop, it could get no more of the CPU than the shop does.
    let crawlers =
        [pool_of(&lab, "crawler")?, pool_of(&lab, "crawler")?, pool_of(&lab, "crawler")?];
    let (_shop, gate) = Shop::open(&lab, &main_gate(OBSERVE))?;
    // The same user, address and shape as the shop's own pages.
    let flood = crawlers.each_ref().map(|pool| offer(pool, page(&lab), 500.0));
    assert_cause(&gate, &present_episode(&gate)?, "application", "crawler")?;
    // The forecast covers the whole overload, at whose start the shop had most of the CPU.
    wait::until("the status tells whom enforcing would refuse", || {
        let status = gate.command("status")?.run()?;
        let fate = |name: &str| status.lines().find(|line| line.contains(name)).unwrap_or_default();
        Ok(status.contains("not helping")
            && status.contains("mode=enforce")
            && fate("\"crawler\"").contains("refused first")
            && fate("\"web\"").contains("spared"))
    })?;

    drop(flood);
    wait::until("the episode ends in the log", || Ok(log_entries(&gate) > 0))?;
    let [episode] = &episodes(&gate)?[..] else { panic!("there was one episode") };
    assert_cause(&gate, episode, "application", "crawler")?;
    assert!(episode["ongoing"] == false && log_entries(&gate) == 1);
    assert_eq!(gate.metrics()?.sum("dbweir_episodes_total")?, 1.0);
    Ok(())
}

fn blames_a_storm(settings: &str) -> Result<()> {
    let mut lab = Lab::start()?;
    let mut other = lab.guest()?;
    let (_shop, gate) = Shop::open(&lab, &main_gate(settings))?;
    let (_storm, address) = lab.as_guest(&mut other, |lab| {
        let load = Load::patient(Arrivals::steady(150.0, HANG), lab.cpu_query(ms(10)));
        let load = Load { patience: Some(ms(500)), ..load };
        (load.start(&lab.clients, lab.target()), lab.client_address())
    });
    let episode = present_episode(&gate)?;
    assert_cause(&gate, &episode, "address", &format!("\"{address}\""))?;
    assert_eq!(episode["suspects"][0]["measure"], "connections_per_second");
    Ok(())
}

#[test]
fn a_storm_is_blamed_on_its_address() -> Result<()> {
    blames_a_storm("")
}

#[test]
fn a_storm_is_blamed_on_its_address_while_observing() -> Result<()> {
    blames_a_storm(OBSERVE)
}

#[test]
fn values_are_never_shown_and_names_stay_text() -> Result<()> {
    const NAME: &str = "x'; $(id) \"y";
    const TABLE: &str = "\"t\u{1b}[2J\u{202e}\"";
    let lab = Lab::start()?;
    lab.ask(&format!("CREATE TABLE {TABLE} AS SELECT 1 AS one"))?;
    let sql = format!(
        "/*route='hush'*/ SELECT 'hush', E'\\'hush', $tag$hush$tag$, 7654321, ({}) -- hush
         FROM {TABLE} WHERE 'hush' <> '{}'",
        lab.cpu_query(ms(20)),
        // So long that it is cut short within a string.
        "hush ".repeat(20_000)
    );
    let pool = pool_of(&lab, NAME)?;
    let mut gate = attached(&lab, &main_gate(""))?;
    let _load = offer(&pool, RequestKind::query("secret", sql), 200.0);
    present_episode(&gate)?;

    let mut top = Terminal::open(&lab, &gate.command("top")?)?;
    top.wait_until("the statement and its client are shown", |screen| {
        screen.contains(NAME) && screen.to_lowercase().contains("select")
    })?;
    let mut said = vec![top.screen().contents(), history(&gate)?, format!("{:?}", gate.metrics()?)];
    for words in
        [&["why"][..], &["why", "--json"], &["throttle", "--application", NAME, "9"], &["status"]]
    {
        said.push(gate.command(words[0])?.args(&words[1..]).run()?);
    }
    gate.daemon.signal(Signal::SIGTERM)?;
    said.push(gate.daemon.finish()?);
    assert_eq!(log_entries(&gate), 1);
    for text in said {
        assert!(!["hush", "7654321", "\u{1b}"].iter().any(|it| text.contains(it)), "{text}");
    }
    Ok(())
}
