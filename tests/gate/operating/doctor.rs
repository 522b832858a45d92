//! `dbweir doctor`, on the server's host.

use anyhow::{Context, Result};
use lab::{
    Lab,
    bpf::{Allows, attach_program},
    gate::binary,
    network::Hook,
    postgres::PORT,
    process::Run,
};

use super::{OTHER_PORT, other_server};

/// Returns the report, having checked that the exit code agrees with it.
fn doctor(lab: &Lab, arguments: &[&str]) -> Result<String> {
    let output = lab.server.command(binary()?).arg("doctor").args(arguments).output()?;
    let report = String::from_utf8(output.stdout)?;
    let failed = report.lines().any(|line| line.starts_with("FAIL"));
    assert_eq!(output.status.code(), Some(failed.into()), "{report}");
    Ok(report)
}

/// The verdict on a replay to `port`.
fn replay_to(port: u16, report: &str) -> Result<&str> {
    let is_verdict = |line: &&str| line.contains("replay") && line.contains(&port.to_string());
    report.lines().find(is_verdict).with_context(|| format!("no replay to {port} in:\n{report}"))
}

#[test]
fn a_healthy_host_passes() -> Result<()> {
    let lab = Lab::start()?;
    let report = doctor(&lab, &[])?;
    assert!(!report.contains("FAIL") && report.contains("postgres"), "{report}");
    assert!(replay_to(PORT, &report)?.starts_with("ok"), "{report}");
    assert_eq!(lab.connect()?.value("SELECT 1")?, "1");
    Ok(())
}

#[test]
fn a_firewall_that_drops_replays_is_found() -> Result<()> {
    let lab = Lab::start()?;
    let _other = other_server(&lab)?;
    lab.network.server.add_rule(Hook::Input, &format!("iifname lo tcp dport {PORT} drop"))?;

    let report = doctor(&lab, &["--port", &PORT.to_string()])?;
    let verdict = replay_to(PORT, &report)?;
    assert!(verdict.starts_with("FAIL"), "{report}");
    let remedy = report.lines().skip_while(|line| *line != verdict).nth(1).unwrap_or_default();
    assert!(remedy.contains("firewall") && remedy.contains(" on lo"), "{report}");

    let report = doctor(&lab, &["--port", &OTHER_PORT.to_string()])?;
    assert!(replay_to(OTHER_PORT, &report)?.starts_with("ok"), "{report}");
    assert!(!report.contains("FAIL"), "{report}");
    Ok(())
}

#[test]
fn it_agrees_with_the_daemon_on_an_ancestors_program() -> Result<()> {
    for allows in [Allows::Nothing, Allows::Override, Allows::Multi] {
        let lab = Lab::start()?;
        attach_program(&lab.cgroup().path(), allows)?;
        let (report, has_room) = (doctor(&lab, &[])?, allows == Allows::Multi);
        assert_eq!(report.contains("FAIL"), !has_room, "{allows:?}: {report}");
        assert_eq!(report.contains("BPF_F_ALLOW_MULTI"), !has_room, "{allows:?}: {report}");
        assert_eq!(lab.gate().is_ok(), has_room, "{allows:?}");
    }
    Ok(())
}

#[test]
fn a_kernel_is_judged_by_what_it_loads_and_not_by_its_version() -> Result<()> {
    let lab = Lab::start()?;
    let mut disguised = lab.server.command("setarch");
    let report = disguised.arg("--uname-2.6").arg(binary()?).arg("doctor").run()?;
    assert!(report.contains("ok   Linux 2.6."), "{report}");
    Ok(())
}
