//! The gate finds its server: late, socket-activated, or in a container.

use std::time::{Duration, Instant};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Load},
    gate::{Gate, Status},
    hosts::{Cgroup, Quota},
    services::plain::{PlainServer, unused_port},
    wait::{self, HANG},
};

use super::{OTHER_PORT, attached, main_gate, plain_cgroup, plain_gate};
use crate::support::{ms, weather_a_storm};

const HALF_A_CPU: Quota = Quota { time: ms(50), period: ms(100) };

fn with_half_a_cpu(lab: &Lab) -> Result<Cgroup> {
    let cgroup = lab.cgroup().child("limited").make_with_cpu_controller()?;
    cgroup.set_quota(HALF_A_CPU)?;
    Ok(cgroup)
}

fn assert_detached(gate: &Gate) -> Result<()> {
    let output = gate.command("status")?.arg("--json").output()?;
    let gates = Status::all_in(&String::from_utf8(output.stdout)?)?;
    assert!(matches!(&gates[..], [only] if !only.attached), "{gates:?}");
    assert_eq!(output.status.code(), Some(1));
    Ok(())
}

fn attaches_soon(gate: &Gate) -> Result<()> {
    let start = Instant::now();
    wait::until("the gate is attached", || {
        assert!(start.elapsed() < Duration::from_secs(3), "the gate has not attached");
        Ok(gate.status().is_ok())
    })
}

/// Checks that the gate sheds a storm on `server`.
fn protects(lab: &Lab, gate: &Gate, server: &PlainServer) -> Result<()> {
    let before = gate.status()?.shed;
    let load = Load::patient(Arrivals::steady(400.0, HANG), "1000000".into());
    let storm = load.start(&lab.clients, server.destination.clone());
    gate.wait_until("the gate sheds", |status| status.shed > before)?;
    assert!(storm.stop()?.total().answered > 0);
    Ok(())
}

#[test]
fn a_database_that_starts_after_the_daemon() -> Result<()> {
    let mut lab = Lab::start()?;
    lab.database.stop()?;
    let gate = Gate::from_config(&lab, &main_gate(""))?;
    assert_detached(&gate)?;
    assert_eq!(gate.metrics()?.sum("dbweir_attached")?, 0.0);

    lab.database.start_again()?;
    attaches_soon(&gate)?;
    assert_eq!(gate.metrics()?.sum("dbweir_attached")?, 1.0);
    assert_eq!(gate.status()?.protocol, "postgres");
    weather_a_storm(&lab, &gate).map(drop)
}

#[test]
fn a_server_that_inherits_its_listener() -> Result<()> {
    let lab = Lab::start()?;
    let server = PlainServer::activated(&lab, &with_half_a_cpu(&lab)?, OTHER_PORT)?;
    let gate = attached(&lab, &plain_gate(OTHER_PORT))?;
    protects(&lab, &gate, &server)?;
    // The quota is on the cgroup of the tasks, and not on that of the listener.
    assert_eq!(gate.status()?.cpus, HALF_A_CPU.cpus());
    Ok(())
}

#[test]
fn a_container_is_found_and_followed() -> Result<()> {
    let lab = Lab::start()?;
    let port = unused_port()?;
    let first = PlainServer::start(&lab, &lab.network.server, &with_half_a_cpu(&lab)?, port)?;
    let gate = Gate::outside(&lab, &plain_gate(port))?;
    attaches_soon(&gate)?;
    protects(&lab, &gate, &first)?;
    assert_eq!(gate.status()?.cpus, HALF_A_CPU.cpus());

    drop(first);
    wait::until("the gate is detached", || Ok(gate.status().is_err()))?;
    let second = PlainServer::start(&lab, &lab.network.client, &plain_cgroup(&lab)?, port)?;
    attaches_soon(&gate)?;
    protects(&lab, &gate, &second)?;
    assert_eq!(gate.status()?.cpus, 1.0);
    Ok(())
}

#[test]
fn a_daemon_in_a_container_looks_no_further() -> Result<()> {
    let lab = Lab::start()?;
    let (port, cgroup) = (unused_port()?, plain_cgroup(&lab)?);
    let _elsewhere = PlainServer::start(&lab, &lab.network.client, &cgroup, port)?;
    let gate = Gate::from_config(&lab, &plain_gate(port))?;
    // Time for it to look again, as it does while it is detached.
    std::thread::sleep(ms(1500));
    assert_detached(&gate)?;

    let beside = PlainServer::start(&lab, &lab.network.server, &cgroup, port)?;
    attaches_soon(&gate)?;
    beside.visit(&lab)?;
    gate.wait_until("the visit is counted", |status| status.offered == 1).map(drop)
}
