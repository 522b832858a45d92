//! Silence and garbage at each of the daemon's own sockets.

use std::time::{Duration, Instant};

use anyhow::Result;
use lab::{
    Lab,
    client::{Clients, Endpoint, Manner, Pests},
    gate::{Gate, METRICS},
    wait,
};

use super::{Bystander, assert_memory_is_bounded};
use crate::support::{REFUSAL, failed_open, storm};

const MAX_REFUSER_CONNECTIONS: usize = 2048;
/// Descriptors that come and go for other reasons.
const SPARE: usize = 16;
/// Prometheus gives up after this long, unless it is told otherwise.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

/// An SSLRequest, and the StartupMessage that follows a no.
const LOGIN: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f\0\0\0\x17\0\x03\0\0user\0postgres\0\0";

fn still_answers(gate: &Gate, bystander: &mut Bystander) -> Result<()> {
    assert_eq!(failed_open(&gate.status()?, "stale_heartbeat"), 0);
    let asked = Instant::now();
    assert_eq!(gate.metrics()?.sum("dbweir_attached")?, 1.0);
    assert!(asked.elapsed() < SCRAPE_TIMEOUT, "/metrics took {:?}", asked.elapsed());
    assert_memory_is_bounded(gate, 0)?;
    bystander.is_served()
}

fn closes_them_all(gate: &Gate, at_rest: usize) -> Result<()> {
    wait::until("the daemon has closed their connections", || {
        Ok(gate.footprint()?.descriptors <= at_rest + SPARE)
    })
}

/// In a storm, nearly all that connect are shed. Returns how many of them were reset.
fn pester_the_refuser(manners: &[Manner], count: usize) -> Result<usize> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let (mut bystander, at_rest) = (Bystander::new(&lab)?, gate.footprint()?.descriptors);
    let storm = storm(&lab, &gate)?;
    let pests = Pests::start(&lab.clients, &Endpoint::Tcp(lab.address), LOGIN, manners, count)?;
    assert!(gate.footprint()?.descriptors <= at_rest + MAX_REFUSER_CONNECTIONS + SPARE);
    still_answers(&gate, &mut bystander)?;
    storm.stop()?;
    wait::until("many have been told why they are refused", || {
        Ok(pests.dismissed().iter().filter(|heard| heard.contains(REFUSAL)).count() > count / 4)
    })?;
    closes_them_all(&gate, at_rest)?;
    drop(pests);
    Ok(gate.wait_until_idle()?.shed_by_reset)
}

#[test]
fn thousands_of_silent_clients_on_the_refuser() -> Result<()> {
    let reset = pester_the_refuser(&[Manner::Silent], 2 * MAX_REFUSER_CONNECTIONS)?;
    assert!(reset > 0, "the refuser was never full");
    Ok(())
}

#[test]
fn on_the_refuser() -> Result<()> {
    pester_the_refuser(&Manner::ALL, 600).map(drop)
}

fn pester_an_endpoint(endpoint: fn(&Gate) -> Endpoint, request: &'static [u8]) -> Result<()> {
    const COUNT: usize = 600;
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let (mut bystander, at_rest) = (Bystander::new(&lab)?, gate.footprint()?.descriptors);
    let neighbours = Clients::at(&lab.server)?;
    let pests = Pests::start(&neighbours, &endpoint(&gate), request, &Manner::ALL, COUNT)?;
    still_answers(&gate, &mut bystander)?;
    wait::until("the loud ones have been hung up on", || Ok(pests.dismissed().len() >= COUNT / 4))?;
    drop(pests);
    closes_them_all(&gate, at_rest)?;
    assert_eq!(gate.status()?.mode, "enforce");
    Ok(())
}

#[test]
fn on_the_control_socket() -> Result<()> {
    // Had any of them been understood, the gate would be observing.
    let request = br#"{"set":{"gate":null,"settings":[["mode","observe"]]}}"#;
    pester_an_endpoint(|gate| Endpoint::Unix(gate.control_socket().into()), request)
}

#[test]
fn on_the_metrics_port() -> Result<()> {
    let request = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n";
    pester_an_endpoint(|_| Endpoint::Tcp(METRICS), request)
}
