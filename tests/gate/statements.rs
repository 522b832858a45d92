//! Refusing and cancelling statements on open connections.

mod cancels;
mod drivers;
mod faults;
mod overload;
mod spared;

use anyhow::Result;
use lab::{
    Lab,
    client::Session,
    gate::Gate,
    wire::postgres::{Request, Target},
};

const SETTING: &str = "refuse = \"statements\"";
const CANCELLED: &str = "ERROR 57014: canceling statement due to user request";

/// `spin` keeps a CPU busy for so many seconds.
const SCHEMA: &str = "
    CREATE TABLE entries (entry int);
    GRANT ALL ON entries TO PUBLIC;
    CREATE FUNCTION spin(seconds float) RETURNS int LANGUAGE plpgsql PARALLEL SAFE AS $$
        DECLARE stop timestamptz := clock_timestamp() + seconds * interval '1s';
        BEGIN WHILE clock_timestamp() < stop LOOP END LOOP; RETURN 1; END $$";

/// Both have one shape. It writes, so it can be refused but never cancelled.
const ENDLESS_WRITE: &str = "INSERT INTO entries SELECT spin(600)";
const QUICK_WRITE: &str = "INSERT INTO entries SELECT spin(0)";
const ENDLESS_READ: &str = "SELECT spin(600)";

/// As many as a small pool has.
const POOL: usize = 16;

fn refusing(lab: &Lab, classes: &str) -> Result<Gate> {
    lab.ask(SCHEMA)?;
    lab.gate_with_settings(&format!("{SETTING}\n{classes}"))
}

fn sessions(lab: &Lab, target: &Target, count: usize) -> Result<Vec<Session>> {
    (0..count).map(|_| Session::open(&lab.clients, target.clone())).collect()
}

/// Fills a pool with one statement, and returns once the gate refuses more of it.
fn jam(lab: &Lab, gate: &Gate, target: &Target, sql: &str) -> Result<Vec<Session>> {
    let mut pool = sessions(lab, target, POOL)?;
    pool.iter_mut().try_for_each(|session| session.send(&[Request::Simple(sql)]))?;
    gate.wait_until("statements are being shed", |status| status.statements.shedding)?;
    Ok(pool)
}

fn is_refused<T>(result: Result<T>) -> Result<bool> {
    match result {
        Ok(_) => Ok(false),
        Err(error) if error.to_string() == CANCELLED => Ok(true),
        Err(error) => Err(error),
    }
}

/// A new connection is never refused until the daemon has seen whose it is.
fn refused_session(lab: &Lab, target: &Target) -> Result<Session> {
    let mut session = Session::open(&lab.clients, target.clone())?;
    session.query("SELECT 1")?;
    lab::wait::until("the write is refused", || {
        session.query("BEGIN")?;
        let refused = is_refused(session.query(QUICK_WRITE));
        session.query("ROLLBACK").and(refused)
    })?;
    Ok(session)
}

/// How many backends are running exactly this.
fn running(session: &mut Session, sql: &str) -> Result<usize> {
    let count = format!(
        "SELECT count(*) FROM pg_stat_activity
         WHERE state = 'active' AND backend_type = 'client backend' AND query = $q${sql}$q$"
    );
    Ok(session.value(&count)?.parse()?)
}
