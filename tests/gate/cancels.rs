//! A cancel of any kind works on a request that the server has not seen yet.

use anyhow::Result;
use lab::{
    Lab,
    client::{Pool, Session},
    process::{Process, Run},
    services::Kind,
    wire::{postgres::Request, tls::Version},
};

use crate::{
    line::Line,
    support::{assert_cancelled, gate_with_one_slot, ms},
};

fn a_parked_write_is_cancelled(
    lab: &Lab,
    cancel: impl FnOnce(&Session, &str) -> Result<()>,
) -> Result<()> {
    let (mut line, mut session) = Line::new(lab)?;
    let pid = session.value("CREATE TABLE marks (n int); SELECT pg_backend_pid()")?;
    line.park(&mut session, &[Request::Simple("INSERT INTO marks SELECT 1 FROM pg_sleep(5)")])?;
    cancel(&session, &pid)?;
    assert_cancelled(&mut session);
    // No signal is left over for the next statement.
    assert_eq!(session.query("SELECT count(*) FROM marks, pg_sleep(0.2)")?, ["0"]);
    line.finish()
}

#[test]
fn in_plaintext() -> Result<()> {
    a_parked_write_is_cancelled(&Lab::start()?, |session, _| session.cancel())
}

#[test]
fn under_tls() -> Result<()> {
    let lab = Lab::encrypted(Version::Tls13)?;
    a_parked_write_is_cancelled(&lab, |session, _| session.cancel_with(lab.target().tls))
}

#[test]
fn by_pg_cancel_backend_on_the_unix_socket() -> Result<()> {
    let lab = Lab::start()?;
    a_parked_write_is_cancelled(&lab, |_, pid| {
        let mut admin = Session::open(&lab.clients, lab.local_target())?;
        admin.query(&format!("SELECT pg_cancel_backend({pid})")).map(drop)
    })
}

fn kill_query_stops_a_parked_insert(tls: Option<Version>) -> Result<()> {
    let mut lab = Lab::serving(&[Kind::Mariadb], tls)?;
    lab.ask("CREATE TABLE marks (n int)")?;
    let (gate, mut admin) = (gate_with_one_slot(&lab)?, lab.guest()?);
    let crowd = Pool::looping(&lab, 8, lab.cpu_query(ms(80)))?;
    gate.wait_until("the crowd waits", |status| status.waiting_requests == 7)?;

    // It pauses first, so that it is no newcomer. MySQL takes the kill of a `SLEEP` for no error.
    let script = format!(
        "SELECT CONCAT('id ', CONNECTION_ID(), '.');\nsystem sleep 0.6\nDO 1;\n\
         system echo ready\nINSERT INTO lab.marks {};\n",
        lab.cpu_query(ms(5000))
    );
    let mut writer = lab.mariadb_tool("mariadb");
    writer.arg("--unbuffered").stdin(std::fs::File::open(lab.write_file("write.sql", &script)?)?);
    let mut writer = Process::start(&mut writer, lab.dir())?;
    writer.wait_for_log("ready")?;
    gate.wait_until("the insert waits too", |status| status.waiting_requests == 8)?;
    let log = writer.log();
    let id = log.lines().find_map(|line| line.strip_prefix("id ")?.strip_suffix('.'));
    let kill = format!("--execute=KILL QUERY {}", id.unwrap_or_default());
    lab.as_guest(&mut admin, |lab| lab.mariadb_tool("mariadb").arg(kill).run())?;

    assert!(!writer.wait()?.success() && writer.log().contains("ERROR 1317"), "{}", writer.log());
    crowd.stop()?;
    assert_eq!(lab.ask("SELECT count(*) FROM marks")?, ["0"]);
    Ok(())
}

#[test]
fn kill_query_in_plaintext() -> Result<()> {
    kill_query_stops_a_parked_insert(None)
}

#[test]
fn kill_query_under_tls() -> Result<()> {
    kill_query_stops_a_parked_insert(Some(Version::Tls13))
}
