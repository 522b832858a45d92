//! Address translation in the database's own network namespace, which replays must survive.

use anyhow::Result;
use lab::{Lab, network::Hook, postgres::PORT};

use crate::support::{busy_pool, keeps_parking, weather_a_storm};

/// Clients dial another port, which `translation` turns into the database's.
fn translated(translation: &str) -> Result<Lab> {
    const DIALLED: u16 = 6432;
    let mut lab = Lab::start()?;
    lab.network.server.add_rule(Hook::Nat, &format!("tcp dport {DIALLED} {translation}"))?;
    lab.address.set_port(DIALLED);
    Ok(lab)
}

fn redirected() -> Result<Lab> {
    translated(&format!("redirect to :{PORT}"))
}

/// The address changes too, to one that clients have no route to.
fn forwarded() -> Result<Lab> {
    const INNER: &str = "198.51.100.1";
    let lab = translated(&format!("dnat ip to {INNER}:{PORT}"))?;
    lab.network.server.run(&format!("ip address add {INNER}/32 dev lo"))?;
    Ok(lab)
}

fn sheds_a_storm(lab: &Lab) -> Result<()> {
    let gate = lab.gate()?;
    let clients = weather_a_storm(lab, &gate)?;
    let status = gate.wait_until_idle()?;
    assert_eq!((status.shed, status.breaker), (clients.refused(), None));
    Ok(())
}

fn paces_a_pool(lab: &Lab) -> Result<()> {
    let gate = lab.gate()?;
    let pool = busy_pool(lab, &gate)?;
    keeps_parking(&gate)?;
    pool.stop()?;
    gate.wait_until_idle()?;
    Ok(())
}

#[test]
fn a_storm_under_redirect() -> Result<()> {
    sheds_a_storm(&redirected()?)
}

#[test]
fn a_storm_under_dnat() -> Result<()> {
    sheds_a_storm(&forwarded()?)
}

#[test]
fn a_pool_under_redirect() -> Result<()> {
    paces_a_pool(&redirected()?)
}

#[test]
fn a_pool_under_dnat() -> Result<()> {
    paces_a_pool(&forwarded()?)
}
