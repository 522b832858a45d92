//! A SYN from a port that the server has in TIME_WAIT. Some kernels mishandle the drop of one.

use std::{fs, io::Read};

use anyhow::Result;
use lab::{
    Lab,
    client::dialling::Dialling,
    gate::{Gate, GateOptions},
    network::come_back,
    wait,
};

use super::{doomed_login, narrow};
use crate::support::{REFUSAL, assert_all_answered, burst, failed_open, ms, with_own_mounts};

const CLIENTS: usize = 20;
const TYPES: &str = "/sys/kernel/btf/vmlinux";

/// Where the name of the field is, by which the daemon knows a sound kernel.
fn sign_in(types: &[u8]) -> Option<usize> {
    const SIGN: &[u8] = b"\0tcp_tw_isn\0";
    types.windows(SIGN.len()).position(|name| name == SIGN)
}

/// A gate with one slot, whose daemon is shown the types of a kernel that has the flaw.
fn gate_on_a_flawed_kernel(lab: &Lab, wait: &str) -> Result<Gate> {
    let (mut types, copy) = (fs::read(TYPES)?, lab.dir().join("vmlinux"));
    if let Some(at) = sign_in(&types) {
        types[at + 1] = b'_';
    }
    fs::write(&copy, types)?;
    let script = format!("mount --bind {} {TYPES}", copy.display());
    lab.gate_with(&GateOptions { wrapper: with_own_mounts(&script), ..narrow(lab, wait) })
}

/// How many of the clients were parked, and how many were spared that.
fn visit(lab: &Lab, gate: &Gate, clients: usize) -> Result<(usize, usize)> {
    let counts = || {
        let status = gate.wait_until_idle()?;
        anyhow::Ok((status.parked_connections, failed_open(&status, "time_wait")))
    };
    let before = counts()?;
    assert_all_answered(&burst(lab, clients, lab.cpu_query(ms(10))).finish()?.total());
    let after = counts()?;
    Ok((after.0 - before.0, after.1 - before.1))
}

fn assert_spared(lab: &Lab, gate: &Gate, clients: usize) -> Result<()> {
    let (parked, spared) = visit(lab, gate, clients)?;
    assert!(parked == 0 && spared > 0, "{parked} were parked and {spared} spared");
    Ok(())
}

fn assert_parked(lab: &Lab, gate: &Gate) -> Result<()> {
    let (parked, spared) = visit(lab, gate, CLIENTS)?;
    assert!(parked > 0 && spared == 0, "{parked} were parked and {spared} spared");
    Ok(())
}

#[test]
fn it_is_parked_like_any_other_on_a_sound_kernel() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate_with(&narrow(&lab, "patient"))?;
    come_back(&lab, CLIENTS)?;
    if sign_in(&fs::read(TYPES)?).is_some() {
        assert_parked(&lab, &gate)
    } else {
        assert_spared(&lab, &gate, CLIENTS)
    }
}

#[test]
fn it_is_spared_whether_the_server_closed_before_the_gate_or_under_it() -> Result<()> {
    let lab = Lab::start()?;
    come_back(&lab, CLIENTS)?;
    let gate = gate_on_a_flawed_kernel(&lab, "patient")?;
    assert_spared(&lab, &gate, CLIENTS)?;
    come_back(&lab, CLIENTS)?;
    assert_spared(&lab, &gate, CLIENTS)?;
    // Clients on fresh ports are not let off.
    lab.clients.dial(Dialling::Plain)?;
    assert_parked(&lab, &gate)
}

#[test]
fn it_is_spared_if_the_refuser_closed() -> Result<()> {
    let lab = Lab::start()?;
    let gate = gate_on_a_flawed_kernel(&lab, "nowait")?;
    let mut ports = Vec::new();
    wait::until("clients have been refused, and waited for the close", || {
        for mut stream in (0..CLIENTS).map(|_| doomed_login(&lab)).collect::<Result<Vec<_>>>()? {
            let mut said = Vec::new();
            stream.read_to_end(&mut said)?;
            if String::from_utf8_lossy(&said).contains(REFUSAL) {
                ports.push(stream.local_addr()?.port());
            }
        }
        Ok(ports.len() >= CLIENTS / 2)
    })?;
    ports.sort_unstable();
    ports.dedup();
    let clients = ports.len();
    lab.clients.dial(Dialling::FromPorts(ports))?;
    assert_spared(&lab, &gate, clients)
}
