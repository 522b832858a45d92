//! Servers other than PostgreSQL, and several of them behind one daemon.

mod kills;
mod mariadb;
mod redis;
mod refusals;
mod sessions;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load},
    services::Kind,
    wait::{self, HANG},
};

use crate::support::ms;

const UNKNOWN: &str = "unknown server";

#[test]
fn each_protocol_is_detected() -> Result<()> {
    let mut lab = Lab::serving(&[Kind::Mariadb, Kind::Redis, Kind::Http, Kind::Tcp], None)?;
    let gate = lab.gate()?;
    let protocols = Vec::from_iter(gate.statuses()?.into_iter().map(|status| status.protocol));
    assert_eq!(protocols, ["mysql", "redis", "http", "tcp"]);
    let log = gate.daemon.log();
    let unknown = Vec::from_iter(log.lines().filter(|line| line.contains(UNKNOWN)));
    assert!(matches!(unknown[..], [line] if line.contains("python")), "{unknown:?}");

    drop(gate);
    lab.services.clear();
    assert_eq!(lab.gate()?.status()?.protocol, "postgres");
    Ok(())
}

#[test]
fn two_gates_on_one_cpu_both_answer_in_a_storm() -> Result<()> {
    let lab = Lab::serving(&[Kind::Mariadb, Kind::Redis], None)?;
    let gate = lab.gate()?;
    let storms = Vec::from_iter(lab.services.iter().map(|service| {
        Load::patient(Arrivals::steady(300.0, HANG), service.cpu_query(ms(20)))
            .start(&lab.clients, service.destination.clone())
    }));
    wait::until("both gates shed", || {
        Ok(gate.statuses()?.iter().all(|status| status.overloaded && status.shed >= 100))
    })?;
    let since = storms[0].elapsed();
    wait::until("both answer clients that came since", || {
        Ok(storms.iter().all(|storm| storm.so_far().summary(since..HANG).answered >= 20))
    })?;
    assert!(storms.iter().all(|storm| !storm.remaining().is_zero()));
    for storm in storms {
        assert_eq!(storm.stop()?.total().errors, [].into());
    }
    Ok(())
}
