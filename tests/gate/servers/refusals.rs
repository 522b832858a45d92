//! What real clients make of each protocol's refusal. `docs/clients.md` rests on these.

use std::process::Command;

use anyhow::{Result, ensure};
use lab::{Lab, client::RESET, drivers, gate::Gate, process::Run, services::Kind};

use super::UNKNOWN;
use crate::support::{REFUSAL, complaint, weather_with_refusal};

const UNAVAILABLE: &str = "503 Service Unavailable";

/// Each of `clients` says its words in a storm, and is served afterwards.
fn refuses(
    lab: &Lab,
    gate: &Gate,
    refusal: &str,
    clients: &mut [(Command, &[&str])],
) -> Result<()> {
    let storm = weather_with_refusal(lab, gate, refusal, || {
        clients.iter_mut().try_for_each(|(client, words)| {
            let complaint = complaint(client)?;
            // For `--nocapture`.
            eprintln!("{complaint}");
            ensure!(words.iter().all(|it| complaint.contains(it)), "{words:?} are missing");
            Ok(())
        })
    })?;
    assert_eq!(gate.wait_until_idle()?.shed, storm.refused() + clients.len());
    clients.iter_mut().try_for_each(|(client, _)| client.run().map(drop))
}

fn curl(lab: &Lab, kind: Kind) -> Command {
    let mut curl = lab.client_program("curl");
    curl.args(["--no-progress-meter", "--include", "--fail-with-body"]);
    curl.arg(format!("http://{}:{}/", lab.address.ip(), kind.port()));
    curl
}

#[test]
fn mysql_gets_error_1040() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    let message = format!("Too many connections ({REFUSAL})");
    let mut mariadb = lab.mariadb_tool("mariadb");
    mariadb.arg("--execute=SELECT 1");
    let clients = &mut [
        (mariadb, &["ERROR 1040", &message][..]),
        (drivers::pymysql(&lab, ""), &["OperationalError: (1040, ", REFUSAL]),
    ];
    refuses(&lab, &lab.gate()?, &format!("ERROR 1040: {message}"), clients)
}

#[test]
fn redis_gets_its_own_words() -> Result<()> {
    const MESSAGE: &str = "ERR max number of clients reached";
    let lab = Lab::serving(&[Kind::Redis], None)?;
    let mut cli = lab.redis_tool("redis-cli");
    cli.args(["-e", "GET", "key"]);
    let python = drivers::python(&lab, "with_redis.py");
    let clients =
        &mut [(cli, &[MESSAGE][..]), (python, &["ConnectionError: max number of clients reached"])];
    refuses(&lab, &lab.gate()?, MESSAGE, clients)
}

#[test]
fn http_gets_503() -> Result<()> {
    let lab = Lab::serving(&[Kind::Http], None)?;
    let words = [UNAVAILABLE, "Retry-After: ", REFUSAL];
    refuses(&lab, &lab.gate()?, UNAVAILABLE, &mut [(curl(&lab, Kind::Http), &words)])
}

#[test]
fn an_unknown_server_gets_a_reset() -> Result<()> {
    let lab = Lab::serving(&[Kind::Tcp], None)?;
    let mut curl = curl(&lab, Kind::Tcp);
    // Only so does it name a reset that comes before it has noticed the connection.
    curl.arg("--verbose");
    refuses(&lab, &lab.gate()?, RESET, &mut [(curl, &["reset by peer"])])
}

#[test]
fn a_protocol_that_is_set_is_not_detected() -> Result<()> {
    let lab = Lab::serving(&[Kind::Tcp], None)?;
    let gate = lab.gate_with_settings("protocol = \"http\"")?;
    assert_eq!(gate.status()?.protocol, "http");
    assert!(!gate.daemon.log().contains(UNKNOWN));
    Ok(())
}
