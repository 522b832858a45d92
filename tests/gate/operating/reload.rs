//! `dbweir reload` and SIGHUP apply the file to a running daemon.

use anyhow::Result;
use lab::{
    Lab,
    gate::Gate,
    hosts::class,
    process::{Run, Signal},
    wire::tls::Version,
};

use super::{
    LINE, OTHER_PORT, assert_refused, attached, line_up, main_gate, nobody_was_lost, other_server,
    patient_gate, plain_gate,
};
use crate::support::{
    REFUSAL, assert_all_answered, plaintext_storm, psql_complaint, real_certificate, verifying,
};

fn reload(lab: &Lab, gate: &Gate, config: &str) -> Result<()> {
    lab.configure(config)?;
    gate.command("reload")?.run().map(drop)
}

/// Each gate's name, and how many connections it has been offered.
fn offered(gate: &Gate) -> Result<Vec<(String, usize)>> {
    Ok(gate.statuses()?.into_iter().map(|status| (status.name, status.offered)).collect())
}

#[test]
fn waiters_and_counts_are_kept() -> Result<()> {
    let lab = Lab::start()?;
    let gate = attached(&lab, &patient_gate(&lab, 1))?;
    let clients = line_up(&lab, &gate)?;
    // The new class comes first, so the waiters' own class changes its place in the file.
    let ops = class("ops", "from = [\"198.51.100.0/24\"]\nwait = \"nowait\"");
    reload(
        &lab,
        &gate,
        &patient_gate(&lab, 2).replace("[[gate.class]]", &(ops + "[[gate.class]]")),
    )?;
    let status = gate.status()?;
    assert!(status.limit == 2 && status.waiters > 0, "{status:?}");
    nobody_was_lost(&gate, clients)?;

    lab.ask("SELECT 1")?;
    let status = gate.wait_until("the visit is counted", |status| status.offered > LINE)?;
    assert_eq!((status.class("ops")?.offered, status.class("app")?.offered), (0, LINE + 1));
    Ok(())
}

#[test]
fn a_removed_gate_lets_its_waiters_in() -> Result<()> {
    let lab = Lab::start()?;
    let gate = attached(&lab, &patient_gate(&lab, 1))?;
    let clients = line_up(&lab, &gate)?;
    reload(&lab, &gate, "")?;
    assert_eq!(offered(&gate)?, []);
    assert_all_answered(&clients.finish()?.total());
    Ok(())
}

#[test]
fn gates_come_and_go() -> Result<()> {
    let lab = Lab::start()?;
    let other = other_server(&lab)?;
    let gate = Gate::from_config(&lab, "")?;
    let (main, plain) = (main_gate(""), plain_gate(OTHER_PORT));
    for (config, expected) in [
        (main.clone(), &[("main", 1)][..]),
        (main.clone() + &plain, &[("main", 2), ("plain", 1)]),
        (plain.clone(), &[("plain", 2)]),
        (main + &plain, &[("main", 1), ("plain", 3)]),
    ] {
        reload(&lab, &gate, &config)?;
        gate.wait_until_attached()?;
        lab.ask("SELECT 1")?;
        other.visit(&lab)?;
        let mut counts = offered(&gate)?;
        counts.sort();
        assert_eq!(Vec::from_iter(counts.iter().map(|(name, count)| (&**name, *count))), expected);
    }
    Ok(())
}

#[test]
fn a_bad_file_leaves_the_old_config_until_a_good_one_comes() -> Result<()> {
    let lab = Lab::start()?;
    let mut gate = attached(&lab, &main_gate("limit = 5"))?;
    lab.configure(&main_gate("limit = 9\ntraget = \"30ms\""))?;
    gate.daemon.signal(Signal::SIGHUP)?;
    gate.daemon.wait_for_log("traget")?;
    assert_refused(&mut gate.command("reload")?, &["line 5", "traget"])?;
    lab.configure(&main_gate(
        "limit = 9\ntls_cert = \"/no/such.pem\"\ntls_key = \"/no/such.key\"",
    ))?;
    assert_refused(&mut gate.command("reload")?, &["/no/such"])?;
    assert_eq!(gate.status()?.limit, 5);

    lab.configure(&main_gate("limit = 9"))?;
    gate.daemon.signal(Signal::SIGHUP)?;
    gate.wait_until("the limit is the file's", |status| status.limit == 9).map(drop)
}

#[test]
fn a_new_certificate_is_shown() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let gate = attached(&lab, &main_gate(""))?;
    reload(&lab, &gate, &main_gate(&real_certificate(&lab)?))?;
    let _storm = plaintext_storm(&lab, &gate)?;
    // This client would reject the throw-away certificate that the gate started with.
    let complaint = psql_complaint(verifying(&lab, &mut lab.tool("psql"))?)?;
    assert!(complaint.contains(REFUSAL), "{complaint}");
    Ok(())
}
