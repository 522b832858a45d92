//! A storm from a replica's own address is shed, and the replica still reconnects.

use anyhow::{Result, ensure};
use lab::{
    Lab,
    client::{Arrivals, Load, RunningLoad, Session},
    gate::Gate,
    process::{Process, Run},
    services::Kind,
    wait::{self, HANG},
    wire::tls::Version,
};

use crate::support::ms;

/// More attempts than a replica needs, and far fewer than it would by luck alone.
const FEW: usize = 4;

/// Some twenty times the capacity.
fn heavy_storm(lab: &Lab, gate: &Gate) -> Result<RunningLoad> {
    let load = Load::patient(Arrivals::steady(300.0, HANG), lab.cpu_query(ms(60)));
    let storm = load.start(&lab.clients, lab.destination());
    gate.wait_until("the gate sheds", |status| status.overloaded && status.shed >= 100)?;
    Ok(storm)
}

/// Waits until the replica logs `success` once more, after `cut` has ended its stream.
fn reconnects(
    replica: impl Fn() -> String,
    [success, failure]: [&str; 2],
    cut: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let before = replica().len();
    cut()?;
    wait::until("the replica is back", || {
        let log = &replica()[before..];
        ensure!(log.matches(failure).count() <= FEW, "{log}");
        Ok(log.contains(success))
    })?;
    // For `--nocapture`.
    eprintln!("{}", &replica()[before..]);
    Ok(())
}

#[track_caller]
fn assert_mostly_shed(storm: RunningLoad) {
    let clients = storm.so_far().total();
    assert_eq!(clients.errors, [].into());
    assert!(clients.answered > 0 && clients.refused() > 4 * clients.answered, "{clients:?}");
}

fn end_streams(session: &mut Session) -> Result<()> {
    session.query("SELECT pg_terminate_backend(pid) FROM pg_stat_replication").map(drop)
}

#[test]
fn a_standby_and_pg_receivewal_reconnect() -> Result<()> {
    let mut lab = Lab::encrypted(Version::Tls13)?;
    let standby = lab.add_standby()?;
    let gate = lab.gate()?;
    let mut receiver = lab.tool("pg_receivewal");
    receiver.args(["--verbose", "--no-sync", "--directory"]);
    let mut receiver =
        Process::start(receiver.arg(tempfile::tempdir_in(lab.dir())?.keep()), lab.dir())?;
    receiver.wait_for_log("starting log streaming")?;
    let mut session = lab.connect()?;
    let storm = heavy_storm(&lab, &gate)?;
    reconnects(
        || receiver.log(),
        ["starting log streaming", "overloaded"],
        || {
            reconnects(
                || standby.log(),
                ["started streaming", "overloaded"],
                || end_streams(&mut session),
            )
        },
    )?;
    assert_mostly_shed(storm);
    Ok(())
}

#[test]
fn a_redis_replica_connects_and_sentinel_never_sees_the_master_down() -> Result<()> {
    let lab = Lab::serving(&[Kind::Redis], None)?;
    lab.redis_tool("redis-cli").args(["CONFIG", "SET", "repl-diskless-sync-delay", "0"]).run()?;
    let gate = lab.gate()?;
    let storm = heavy_storm(&lab, &gate)?;
    let master = format!("{} {}", lab.address.ip(), Kind::Redis.port());
    let redis = |name: &str, config: String, flags: &[&str]| {
        let mut command = lab.client_program("redis-server");
        Process::start(command.arg(lab.write_file(name, &config)?).args(flags), lab.dir())
    };
    let watch =
        format!("sentinel monitor lab {master} 2\nsentinel down-after-milliseconds lab 2500");
    let sentinel = redis("sentinel.conf", watch, &["--sentinel"])?;
    let replica = redis("replica.conf", format!("replicaof {master}\nsave \"\""), &[])?;
    reconnects(|| replica.log(), ["Full resync from master", "Connecting to MASTER"], || Ok(()))?;
    let before = gate.status()?.shed;
    gate.wait_until("Sentinel would have given up", |status| status.shed >= before + 800)?;
    let log = sentinel.log();
    assert!(log.contains("+monitor master") && !log.contains("+sdown master"), "{log}");
    assert_mostly_shed(storm);
    Ok(())
}

#[test]
fn a_mariadb_replica_reconnects() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb], None)?;
    let gate = lab.gate()?;
    let replica = lab.mariadb_replica()?;
    let storm = heavy_storm(&lab, &gate)?;
    let mut restart = replica.client();
    restart.arg("--execute=STOP SLAVE; DO SLEEP(0.2); START SLAVE");
    let offered = gate.status()?.offered;
    reconnects(
        || replica.server.log(),
        ["connected to master", "overloaded"],
        || restart.run().map(drop),
    )?;
    // It logs only its first failure, so its attempts are counted in seconds of the storm.
    assert!(gate.status()?.offered - offered < 300 * (FEW + 2));
    assert_mostly_shed(storm);
    Ok(())
}
