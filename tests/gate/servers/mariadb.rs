//! MariaDB's requests are parked, and every kind of dialogue comes through unharmed.

use std::{fs::File, io::Read, net::TcpStream};

use anyhow::Result;
use lab::{
    Lab,
    client::Pool,
    drivers,
    process::{Process, Run},
    services::{Kind, mariadb::PORT},
    wait,
    wire::tls::Version,
};

use crate::support::{keeps_parking, ms, one_slot_and, storm};

/// In `with_pymysql.py`.
const DIALOGUES: [&str; 5] = ["multi_result", "prepared", "load_data", "no_autocommit", "errors"];

fn dialogues_beside_a_parked_pool(tls: Option<Version>) -> Result<()> {
    let mut lab = Lab::serving(&[Kind::Mariadb], tls)?;
    let work = lab.cpu_query(ms(3));
    // Each dialogue has a class to itself, whose count shows that its own requests were parked.
    let mut guests = DIALOGUES.iter().map(|_| lab.guest()).collect::<Result<Vec<_>>>()?;
    let settings = guests.iter().zip(DIALOGUES).map(|(it, name)| it.class(name, "")).collect();
    let gate = lab.gate_with(&one_slot_and(settings))?;
    let pool = Pool::looping(&lab, 8, work.clone())?;
    keeps_parking(&gate)?;

    let talkers = guests.iter_mut().zip(DIALOGUES).map(|(guest, name)| {
        lab.as_guest(guest, |lab| Process::start(drivers::pymysql(lab, &work).arg(name), lab.dir()))
    });
    let mut talkers = talkers.collect::<Result<Vec<_>>>()?;
    for (talker, name) in talkers.iter_mut().zip(DIALOGUES) {
        wait::until(&format!("requests of {name} are parked"), || {
            talker.check_running()?;
            Ok(gate.status()?.class(name)?.parked >= 15)
        })?;
        let turns = talker.log().lines().count();
        wait::until(&format!("{name} goes on"), || {
            talker.check_running()?;
            Ok(talker.log().lines().count() > turns)
        })?;
    }
    drop(talkers);

    compressed(&lab, &work)?;
    binlog_stream(&lab)?;
    keeps_parking(&gate)?;
    pool.stop()?;
    let status = gate.wait_until_idle()?;
    // TCP's own retransmission would hide a replay that was lost or damaged.
    assert_eq!((status.fail_open, status.breaker), (0, None));
    Ok(())
}

/// It pauses first, so that it is no newcomer.
fn compressed(lab: &Lab, work: &str) -> Result<()> {
    let turn = format!("{work}; BEGIN; SELECT repeat('x', 5000); COMMIT;\n");
    let script = format!("SHOW STATUS LIKE 'Compression'; DO SLEEP(0.6);\n{}", turn.repeat(10));
    let output = lab
        .mariadb_tool("mariadb")
        .args(["--compress", "--skip-column-names"])
        .stdin(File::open(lab.write_file("compressed.sql", &script)?)?)
        .run()?;
    let rows = format!("0\n{}\n", "x".repeat(5000)).repeat(10);
    assert!(output == format!("Compression\tON\n{rows}"), "{output}");
    Ok(())
}

fn binlog_stream(lab: &Lab) -> Result<()> {
    let first = lab.ask("SHOW BINARY LOGS")?.remove(0);
    let (file, _size) = first.split_once('|').unwrap_or_default();
    let mut command = lab.mariadb_tool("mariadb-binlog");
    command.args(["--read-from-remote-server", "--stop-never", file]);
    let mut stream = Process::start(&mut command, lab.dir())?;
    for number in 0..3 {
        let change = format!("CREATE TABLE streamed_{number} (n int)");
        lab.ask(&change)?;
        stream.wait_for_log(&change)?;
    }
    Ok(())
}

#[test]
fn dialogues_in_plaintext() -> Result<()> {
    dialogues_beside_a_parked_pool(None)
}

#[test]
fn dialogues_under_tls() -> Result<()> {
    dialogues_beside_a_parked_pool(Some(Version::Tls13))
}

#[test]
fn a_storm_gets_no_host_blocked() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    lab.ask("SET GLOBAL max_connect_errors = 1")?;
    let gate = lab.gate()?;
    assert_eq!(storm(&lab, &gate)?.stop()?.total().errors, [].into());
    gate.wait_until_idle()?;
    assert_eq!(lab.ask("SHOW GLOBAL STATUS LIKE 'Aborted_connects'")?, ["Aborted_connects|0"]);

    // This server does block a host that breaks off its logins.
    wait::until("the host is blocked", || {
        let mut greeting = [0; 256];
        let length = lab
            .network
            .client
            .within(|| Ok(TcpStream::connect((lab.address.ip(), PORT))?.read(&mut greeting)?))?;
        Ok(String::from_utf8_lossy(&greeting[..length]).contains("is blocked"))
    })
}
