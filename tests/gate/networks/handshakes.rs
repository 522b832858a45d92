//! SYNs that are given up, and ports that are used again.

use std::{net::SocketAddr, ops::Range, thread};

use anyhow::Result;
use lab::{
    Lab,
    client::dialling::Dialling,
    gate::Gate,
    network::{Awkward, Hook},
    process::Signal,
    wait,
};
use socket2::{Domain, Socket, Type};

use super::{lab_in, line_of_logins, narrow};
use crate::support::{assert_all_answered, burst, ms};

/// Below those that the clients' host hands out.
const PORTS: Range<u16> = 3000..3010;

/// One SYN from each of [`PORTS`]. Returns once the gate has parked some, and the clients are gone.
fn dial_and_give_up(lab: &Lab, gate: &Gate) -> Result<()> {
    let (before, from, to) = (gate.status()?, lab.client_address(), lab.address);
    lab.network.client.within(|| {
        for port in PORTS {
            let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
            socket.bind(&SocketAddr::new(from, port).into())?;
            // It is still in progress when the socket closes. The gate's counts show that it began.
            let _ = socket.connect(&to.into());
        }
        Ok(())
    })?;
    gate.wait_until("the SYNs are parked", |status| {
        status.offered >= before.offered + PORTS.len()
            && status.parked_connections > before.parked_connections
    })?;
    Ok(())
}

/// Nothing reaches [`PORTS`] any more, so their host does not even send resets.
fn vanish(lab: &Lab) -> Result<()> {
    let rule = format!("tcp dport {}-{} counter drop", PORTS.start, PORTS.end - 1);
    lab.network.client.add_rule(Hook::Input, &rule)
}

fn each_port_is_sent_a_syn_ack(lab: &Lab) -> Result<()> {
    wait::until("the SYNs are answered", || {
        Ok(lab.network.client.counted_by_rules()? >= PORTS.len() as u64)
    })
}

fn parked_syns_leave_nothing(lab: &Lab, granted: impl FnOnce() -> Result<()>) -> Result<()> {
    let gate = lab.gate_with(&narrow(lab, "patient"))?;
    let logins = line_of_logins(lab, &gate)?;
    dial_and_give_up(lab, &gate)?;
    assert_all_answered(&logins.finish()?.total());
    granted()?;
    let status = gate.wait_until_idle()?;
    assert_eq!(status.fail_open, 0);
    assert_eq!(lab.ask("SELECT 1")?, ["1"]);
    Ok(())
}

#[test]
fn a_parked_syn_that_is_given_up_ends_in_a_reset() -> Result<()> {
    let lab = Lab::start()?;
    parked_syns_leave_nothing(&lab, || {
        wait::until("the grants are met with resets", || {
            Ok(lab.network.server.counter("TcpExtEmbryonicRsts")? >= PORTS.len() as u64)
        })
    })
}

#[test]
fn a_parked_syn_whose_client_vanishes_lapses() -> Result<()> {
    let lab = Lab::start()?;
    vanish(&lab)?;
    parked_syns_leave_nothing(&lab, || each_port_is_sent_a_syn_ack(&lab))
}

#[test]
fn a_hung_daemon_refuses_nobody_on_a_port_that_was_shed() -> Result<()> {
    // With cookies no half-open socket is left, so the port's next SYN is looked up anew.
    let lab = lab_in(Awkward::SynCookies)?;
    let mut gate = lab.gate_with(&narrow(&lab, "nowait"))?;
    vanish(&lab)?;
    // The gate speaks only for a database that it has heard lately.
    lab.ask("SELECT 1")?;
    // It takes that in at its next tick.
    thread::sleep(ms(300));
    dial_and_give_up(&lab, &gate)?;
    each_port_is_sent_a_syn_ack(&lab)?;
    assert_eq!(gate.status()?.fail_open, 0);

    gate.daemon.signal(Signal::SIGSTOP)?;
    lab.network.client.clear_rules()?;
    // The heartbeat goes stale, and the marks are still young.
    thread::sleep(ms(600));
    lab.clients.dial(Dialling::FromPorts(PORTS.collect()))?;
    assert_all_answered(&burst(&lab, PORTS.len(), "SELECT 1".into()).finish()?.total());
    Ok(())
}
