//! `dbweir throttle` stops a culprit at once, on open connections.

use anyhow::{Context, Result};
use lab::{Lab, client::Session, process::Run, wait, wire::postgres::Target};

use super::{
    assert_refused, attached,
    incident::{DROP_INDEX, Shop, crash_and_restart, present_episode},
    main_gate,
};
use crate::support::ms;

/// Whether a statement fails as a refused one does.
fn is_refused(session: &mut Session) -> Result<bool> {
    match session.query("SELECT count(*) FROM entries") {
        Err(error) if error.to_string().contains("57014") => Ok(true),
        other => other.map(|_| false),
    }
}

#[test]
fn the_command_that_why_prints_restores_the_other_statements() -> Result<()> {
    let lab = Lab::start()?;
    let (shop, gate) = Shop::open(&lab, &main_gate(""))?;
    lab.ask(DROP_INDEX)?;
    let episode = present_episode(&gate)?;
    // The share of the pages that came in time, in the last second of which all are over.
    let in_time = || {
        let end = shop.pages.elapsed() - ms(600);
        let pages = shop.pages.so_far().summary(end - ms(1000)..end);
        pages.percent(pages.answered)
    };
    wait::until("the pages come late", || Ok(in_time() < 80.0))?;

    let command = episode["commands"][0].as_str().context("there is no command")?;
    let words = command.strip_prefix("dbweir throttle ").context(command.to_owned())?;
    let said = gate.command("throttle")?.args(words.split(' ')).run()?;
    println!("{said}");
    assert!(said.contains("orders") && said.contains("application \"web\""));
    wait::until("the pages come in time", || Ok(in_time() >= 99.0))?;
    gate.wait_until("the status tells of it", |status| status.summary.contains("a throttle"))?;
    Ok(())
}

#[test]
fn a_block_outlasts_a_crash_and_a_reload_until_it_is_lifted_or_expires() -> Result<()> {
    let (lab, config) = (Lab::start()?, main_gate(""));
    lab.ask("CREATE ROLE reports LOGIN; CREATE TABLE entries (); GRANT ALL ON entries TO PUBLIC")?;
    let gate = attached(&lab, &config)?;
    let mut reports =
        Session::open(&lab.clients, Target { user: "reports".into(), ..lab.target() })?;
    let mut other = lab.connect()?;
    gate.command("throttle")?.args(["--user", "reports", "0"]).run()?;
    wait::until("the user is blocked", || is_refused(&mut reports))?;
    assert!(!is_refused(&mut other)?);

    let gate = crash_and_restart(&lab, gate, &config)?;
    gate.command("reload")?.run()?;
    wait::until("the user is blocked again", || is_refused(&mut reports))?;
    let status = || gate.command("status")?.run();
    assert!(status()?.contains("user \"reports\" is blocked until 2"), "{}", status()?);
    gate.command("throttle")?.args(["--user", "reports", "off"]).run()?;
    wait::until("the block is lifted", || Ok(!is_refused(&mut reports)?))?;

    let network = format!("{}/24", lab.client_address());
    gate.command("throttle")?.args(["--address", &network, "0", "--for", "2s"]).run()?;
    wait::until("the address is blocked", || is_refused(&mut other))?;
    wait::until("the block expires", || Ok(!is_refused(&mut other)?))?;
    assert!(!status()?.contains("is blocked"));
    Ok(())
}

#[test]
fn a_mistake_is_named_and_an_idle_throttle_is_warned_of() -> Result<()> {
    let lab = Lab::start()?;
    let gate = attached(&lab, &main_gate(""))?;
    for (words, cause) in [
        ("select 1", "8 hex digits"),
        ("5f2c81d0", "and then a number"),
        ("5f2c81d0 many", "neither a number"),
        ("5f2c81d0 off", "is not throttled"),
        ("5f2c81d0 1 --for 9years", "30days"),
        ("5f2c81d0 1 --gate mian", "no such gate"),
        ("--address 10.0.5 1", "not an address"),
        ("--user reports 5f2c81d0 1", "a shape or a client"),
    ] {
        assert_refused(gate.command("throttle")?.args(words.split(' ')), &[cause])?;
    }
    assert_eq!(gate.metrics()?.sum("dbweir_throttles")?, 0.0);
    gate.set("mode=observe")?;
    let said = gate.command("throttle")?.args(["5f2c81d0", "1"]).run()?;
    assert!(said.contains("matches nothing") && said.contains("only observes"), "{said}");
    assert_eq!(gate.metrics()?.sum("dbweir_throttles")?, 1.0);
    Ok(())
}
