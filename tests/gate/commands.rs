//! What an operator sees: errors, the status and the metrics.

use std::{
    os::{
        linux::net::SocketAddrExt,
        unix::{
            fs::fchown,
            net::{SocketAddr, UnixDatagram},
        },
    },
    path::Path,
    process::Command,
};

use anyhow::Result;
use lab::{
    Lab,
    gate::{binary, gate_table},
    postgres::PORT,
    process::{Process, Run},
    wire::tls::Version,
};

use crate::support::{
    busy_pool, gate_with_one_slot, pacing_gate, unprivileged_dbweir, weather_a_storm,
};

/// Checks that the command fails with one line, which has all of `words` in it.
fn assert_fails(lab: &Lab, command: &mut Command, words: &[&str]) -> Result<()> {
    command.arg("--control-socket").arg(lab.dir().join("failing.sock"));
    let mut process = Process::start(command, lab.dir())?;
    let (status, said) = (process.wait()?, process.log());
    assert_eq!(status.code(), Some(1), "{said}");
    assert!(said.starts_with("dbweir: ") && said.lines().count() == 1, "{said}");
    for word in words {
        assert!(said.contains(word), "no {word:?} in: {said}");
    }
    Ok(())
}

fn dbweir(lab: &Lab, subcommand: &str) -> Result<Command> {
    let mut command = lab.server.command(binary()?);
    command.arg(subcommand);
    Ok(command)
}

#[test]
fn run_without_privileges() -> Result<()> {
    let lab = Lab::start()?;
    let mut command = unprivileged_dbweir(&lab)?;
    assert_fails(&lab, command.args(["run", "--port", &PORT.to_string()]), &["root"])
}

#[test]
fn run_without_a_listener() -> Result<()> {
    let lab = Lab::start()?;
    assert_fails(&lab, dbweir(&lab, "run")?.args(["--port", "5999"]), &["listen", "5999"])
}

#[test]
fn run_with_a_bad_config() -> Result<()> {
    let lab = Lab::start()?;
    let named = "[[gate]]\nname = \"main\"\n";
    for (config, culprit) in [
        (named.to_owned(), "port"),
        (format!("{named}port = {PORT}\nlimt = 4\n"), "limt"),
        (format!("{named}port = {PORT}\nlimit = \"many\"\n"), "auto"),
        (format!("{named}port = {PORT}\nlimit = 0\n"), "limit"),
        ("[[gate]\n".to_owned(), "line 1"),
    ] {
        let path = lab.write_file("bad.toml", &config)?;
        assert_fails(&lab, dbweir(&lab, "run")?.arg("--config").arg(path), &["bad.toml", culprit])?;
    }
    let missing = lab.dir().join("missing.toml");
    assert_fails(&lab, dbweir(&lab, "run")?.arg("--config").arg(missing), &["missing.toml"])
}

#[test]
fn run_with_a_bad_certificate() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    let files = lab.database.certificates()?;
    let (cert, key) = (&files.server, &files.server_key);
    let (missing, junk) = (lab.dir().join("missing.pem"), lab.write_file("junk.pem", "junk")?);
    let both = |cert: &Path, key: &Path| format!("tls_cert = {cert:?}\ntls_key = {key:?}");
    for (settings, words) in [
        (format!("tls_cert = {cert:?}"), ["tls_key", "both"]),
        (both(&missing, key), ["tls_cert", "missing.pem"]),
        (both(&junk, key), ["tls_cert", "junk.pem"]),
        (both(cert, &missing), ["tls_key", "missing.pem"]),
        (both(cert, &junk), ["tls_key", "junk.pem"]),
        (both(cert, &files.authority_key), ["tls_key", "together"]),
    ] {
        let path = lab.write_file("bad.toml", &gate_table("main", PORT, &settings))?;
        assert_fails(&lab, dbweir(&lab, "run")?.arg("--config").arg(path), &words)?;
    }
    Ok(())
}

#[test]
fn run_on_a_port_that_has_a_gate() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let port = PORT.to_string();
    assert_fails(&lab, dbweir(&lab, "run")?.args(["--port", &port]), &["already", &port])?;
    lab.connect()?;
    gate.wait_until("the first gate counts the connection", |status| status.offered == 1)?;
    Ok(())
}

#[test]
fn run_although_an_ordinary_user_holds_the_ports_lock() -> Result<()> {
    let lab = Lab::start()?;
    let name = SocketAddr::from_abstract_name(format!("dbweir/{PORT}"))?;
    let lock = lab.network.server.within(|| Ok(UnixDatagram::bind_addr(&name)?))?;
    fchown(&lock, Some(1000), None)?;
    let mut gate = lab.gate()?;
    gate.daemon.wait_for_log("another user holds")?;
    lab.connect()?;
    gate.wait_until("the gate counts the connection", |status| status.offered == 1)?;
    Ok(())
}

#[test]
fn status_without_a_daemon() -> Result<()> {
    let lab = Lab::start()?;
    assert_fails(&lab, &mut dbweir(&lab, "status")?, &["failing.sock"])
}

#[test]
fn status_describes_the_gate() -> Result<()> {
    let lab = Lab::start()?;
    let gate = gate_with_one_slot(&lab)?;
    let mut session = lab.connect()?;
    for _ in 0..5 {
        session.query("SELECT 1")?;
    }
    let status = gate.wait_until("the requests are counted", |status| status.requests >= 5)?;
    assert_eq!((&*status.name, status.port, &*status.protocol), ("main", PORT, "postgres"));
    assert_eq!((status.limit, status.offered, status.requests, status.shed), (1, 1, 5, 0));
    assert!(status.attached && !status.overloaded && !status.summary.is_empty(), "{status:?}");
    let text = gate.command("status")?.run()?;
    assert!(text.contains("main") && text.contains(&PORT.to_string()), "{text}");
    Ok(())
}

#[test]
fn status_gives_hold_times() -> Result<()> {
    let lab = Lab::start()?;
    let gate = pacing_gate(&lab)?;
    let _pool = busy_pool(&lab, &gate)?;
    // Each of the pool's requests takes several milliseconds of CPU. Its logins took less.
    let status = gate.wait_until("holds are timed", |status| status.hold.p95_seconds > 0.002)?;
    assert!(status.parking_requests, "{status:?}");
    assert!(status.hold.p95_seconds <= status.hold.longest_seconds, "{status:?}");
    Ok(())
}

#[test]
fn every_metric_is_served() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let clients = weather_a_storm(&lab, &gate)?;
    gate.wait_until_idle()?;
    let metrics = gate.metrics()?;

    const GATE: &str = "gate=\"main\"";
    const CLASS: &str = "class=\"default\"";
    let expect = |name: &str, label: &str, is_right: &dyn Fn(f64) -> bool| -> Result<()> {
        let sum = metrics.sum(name)?;
        assert!(is_right(sum), "{name} is {sum}");
        for (labels, _) in metrics.series(name) {
            assert!(labels.contains(GATE) && labels.contains(label), "{name} has {labels}");
        }
        Ok(())
    };
    expect("dbweir_limit", GATE, &|sum| sum >= 2.0)?;
    expect("dbweir_holders", GATE, &|sum| sum == 0.0)?;
    expect("dbweir_waiters", GATE, &|sum| sum == 0.0)?;
    expect("dbweir_breaker_open", GATE, &|sum| sum == 0.0)?;
    expect("dbweir_offered_total", CLASS, &|sum| sum == clients.offered as f64)?;
    expect("dbweir_shed_total", CLASS, &|sum| sum == clients.refused() as f64)?;
    expect("dbweir_fail_open_total", "reason=", &|sum| sum < clients.offered as f64)?;
    for (histogram, label) in [("sojourn", CLASS), ("hold", GATE), ("sched_latency", GATE)] {
        for part in ["bucket", "count", "sum"] {
            expect(&format!("dbweir_{histogram}_seconds_{part}"), label, &|sum| sum > 0.0)?;
        }
    }
    Ok(())
}
