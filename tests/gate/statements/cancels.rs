//! Which statements are cancelled once they run, and which never.

use anyhow::Result;
use lab::{Lab, wait, wire::postgres::Request};

use super::{ENDLESS_READ, ENDLESS_WRITE, POOL, jam, refusing, running, sessions};

/// It looks like a read.
const HIDDEN_WRITE: &str = "
    CREATE FUNCTION record(seconds float) RETURNS int LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO entries VALUES (1); RETURN spin(seconds); END $$";

#[test]
fn a_read_whose_client_has_gone_is_cancelled_and_nothing_that_may_write() -> Result<()> {
    let lab = Lab::start()?;
    let gate = refusing(&lab, "")?;
    let mut operator = lab.connect()?;
    operator.query(HIDDEN_WRITE)?;
    let spared = [ENDLESS_WRITE, "SELECT record(600)", "SELECT spin(0); SELECT pg_sleep(600)"];
    let doomed = [ENDLESS_READ, "SELECT pg_sleep(600)"];
    for sql in spared.into_iter().chain(doomed) {
        let mut session = lab.connect()?;
        session.send(&[Request::Simple(sql)])?;
        wait::until("it runs", || Ok(running(&mut operator, sql)? == 1))?;
    }
    for sql in doomed {
        wait::until("it has ended", || Ok(running(&mut operator, sql)? == 0))?;
    }
    gate.wait_until("both are counted", |status| status.statements.cancelled == 2)?;
    for sql in spared {
        assert_eq!(running(&mut operator, sql)?, 1, "{sql}");
    }
    Ok(())
}

#[test]
fn a_surplus_is_cancelled_with_its_parallel_workers() -> Result<()> {
    const PARALLEL: &str = "SELECT sum(spin(entry)) FROM entries";
    let mut lab = Lab::start()?;
    lab.database.restart_with_settings(
        "max_parallel_workers_per_gather = 2
         max_parallel_workers = 40
         max_worker_processes = 40
         min_parallel_table_scan_size = 0
         parallel_setup_cost = 0",
    )?;
    let gate = refusing(&lab, "")?;
    let mut operator = lab.connect()?;
    operator
        .query("INSERT INTO entries SELECT 600 FROM generate_series(1, 20000); ANALYZE entries")?;
    let _jam = jam(&lab, &gate, &lab.target(), PARALLEL)?;
    wait::until("one is left", || Ok(running(&mut operator, PARALLEL)? == 1))?;
    let workers = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'parallel worker'";
    wait::until("it has the only workers", || Ok(operator.value(workers)? == "2"))?;
    gate.wait_until("the rest are counted", |status| status.statements.cancelled == POOL - 1)?;
    Ok(())
}

/// A cancel would end the wait for the standby, and the commit would be acknowledged.
#[test]
fn no_commit_is_acknowledged_without_its_synchronous_standby() -> Result<()> {
    const COMMITTING: &str = "SELECT record(0.001)";
    let mut lab = Lab::start()?;
    let gate = refusing(&lab, "")?;
    lab.ask(HIDDEN_WRITE)?;
    lab.database.restart_with_settings("synchronous_standby_names = 'paused'")?;
    let mut operator = lab.connect()?;
    let mut committers = sessions(&lab, &lab.target(), POOL)?;
    committers.iter_mut().try_for_each(|session| session.send(&[Request::Simple(COMMITTING)]))?;
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    wait::until("all wait for the standby", || Ok(operator.value(waiting)? == POOL.to_string()))?;

    // Now their shape is heavy, and half of their clients have gone.
    gate.wait_until_attached()?;
    let _jam = jam(&lab, &gate, &lab.target(), "SELECT record(600)")?;
    committers.truncate(POOL / 2);
    let mut reader = lab.connect()?;
    reader.send(&[Request::Simple(ENDLESS_READ)])?;
    drop(reader);
    gate.wait_until("a read has been cancelled", |status| status.statements.cancelled > 0)?;
    assert_eq!(operator.value(waiting)?, POOL.to_string());
    assert_eq!(gate.status()?.statements.cancelled, 1);
    Ok(())
}
