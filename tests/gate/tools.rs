//! PostgreSQL's own programs, beside a pool whose requests are being parked.

use anyhow::Result;
use lab::{
    Lab, pgbench,
    process::{Process, Run, Signal},
    wait,
};

use crate::support::{busy_pool, keeps_parking, pacing_gate};

fn under_load(lab: &Lab, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let gate = pacing_gate(lab)?;
    let pool = busy_pool(lab, &gate)?;
    work()?;
    keeps_parking(&gate)?;
    pool.stop()?;
    assert_eq!(gate.status()?.shed, 0);
    Ok(())
}

/// Unlike [`Run::run`], this gives up on a program that hangs.
fn run(lab: &Lab, line: &str) -> Result<String> {
    let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
    Process::start(lab.tool(program).args(arguments.split(' ')), lab.dir())?.finish()
}

#[test]
fn parallel_dump_and_restore() -> Result<()> {
    let lab = Lab::start()?;
    pgbench::initialize(&lab, 1)?;
    lab.connect()?.query("CREATE DATABASE restored")?;
    under_load(&lab, || {
        run(&lab, "pg_dump --jobs=4 --format=directory --no-sync --file=dump")?;
        run(&lab, "pg_restore --jobs=4 --exit-on-error --dbname=restored dump")?;
        Ok(())
    })?;
    let digest = |database| {
        let sql =
            "SELECT count(*), md5(string_agg(a::text, '' ORDER BY aid)) FROM pgbench_accounts a";
        lab.tool("psql").args(["--no-psqlrc", "-At", "--command", sql, database]).run()
    };
    assert!(digest("restored")?.starts_with("100000|"));
    assert_eq!(digest("restored")?, digest("postgres")?);
    Ok(())
}

#[test]
fn base_backup() -> Result<()> {
    let lab = Lab::start()?;
    under_load(&lab, || {
        run(&lab, "pg_basebackup --checkpoint=fast --no-sync --pgdata=backup").map(drop)
    })?;
    assert!(run(&lab, "pg_verifybackup backup")?.contains("successfully verified"));
    Ok(())
}

#[test]
fn replication_streams() -> Result<()> {
    let lab = Lab::start()?;
    under_load(&lab, || {
        let mut receivers = [lab.receive_wal()?, lab.receive_wal()?, lab.receive_wal()?];
        let mut writer = lab.connect()?;
        writer.query("CREATE TABLE numbers AS SELECT generate_series(1, 20000)")?;
        let written = writer.value("SELECT pg_current_wal_lsn()")?;
        let level =
            format!("SELECT count(*) FROM pg_stat_replication WHERE write_lsn >= '{written}'");
        wait::until("every receiver has caught up", || Ok(writer.value(&level)? == "3"))?;
        receivers.iter_mut().try_for_each(Process::check_running)
    })
}

#[test]
fn listen_and_notify() -> Result<()> {
    let lab = Lab::start()?;
    under_load(&lab, || {
        let (mut listener, mut notifier) = (lab.connect()?, lab.connect()?);
        listener.query("LISTEN news")?;
        let sent: Vec<_> = (0..20).map(|number| number.to_string()).collect();
        for payload in &sent {
            notifier.query(&format!("NOTIFY news, '{payload}'"))?;
        }
        wait::until("every notification has come", || {
            listener.query("")?;
            Ok(listener.notifications().len() >= sent.len())
        })?;
        assert_eq!(listener.notifications(), sent);
        Ok(())
    })
}

#[test]
fn ctrl_c_in_psql() -> Result<()> {
    let lab = Lab::start()?;
    under_load(&lab, || {
        let mut command = lab.tool("psql");
        command.args(["--no-psqlrc", "--command=SELECT pg_sleep(600)"]);
        let mut psql = Process::start(&mut command, lab.dir())?;
        let mut observer = lab.connect()?;
        let sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        wait::until("the query runs", || Ok(!observer.query(sleeping)?.is_empty()))?;
        psql.end(Signal::SIGINT)?;
        assert!(psql.log().contains("canceling statement due to user request"), "{}", psql.log());
        Ok(())
    })
}
