//! Past each limit that the manual states, open connections pass and a counter rises.

use std::thread;

use anyhow::Result;
use lab::{
    Lab,
    flood::{Flood, Sources},
    gate::{Gate, GateOptions, Status},
    hosts::class,
    process::Signal,
    wait::{self, HANG},
    wire::postgres::Request,
};

use super::{Bystander, assert_memory_is_bounded};
use crate::support::{failed_open, ms};

const RECORDS: u16 = 32_768;
const WAITERS_IN_A_LANE: u16 = 16_384;
const PARKED_BYTES: usize = 16 << 20;
const VALVES: u16 = 4096;

/// A gate whose line hardly moves: it has one slot, and sheds nobody.
struct Jam {
    gate: Gate,
    bystander: Bystander,
    lab: Lab,
}

impl Jam {
    fn new() -> Result<Self> {
        Self::with("")
    }

    /// With more settings for the class of all clients.
    fn with(settings: &str) -> Result<Self> {
        let lab = Lab::start()?;
        let everybody = "from = [\"0.0.0.0/0\", \"::/0\"]\nwait = \"patient\"";
        let settings = class("all", &format!("{everybody}\n{settings}"));
        let gate =
            lab.gate_with(&GateOptions { limit: Some(1), settings, ..Default::default() })?;
        Ok(Self { gate, bystander: Bystander::new(&lab)?, lab })
    }

    /// Sends SYNs, slowly enough for the ring, and all before the gate can take them for a flood.
    fn fill(&mut self, sources: Sources, count: u16) -> Result<Status> {
        const BATCH: usize = 2000;
        let mut flood = Flood::new(&self.lab, sources, count)?;
        for _ in 0..usize::from(count) / BATCH {
            flood.send(BATCH)?;
            thread::sleep(ms(5));
        }
        self.bystander.is_served()?;
        self.gate.wait_until("the ring has been read", |status| {
            status.parked_connections + 100 > status.offered - status.fail_open
        })
    }

    /// Lets the line in, which would otherwise take its longest wait.
    fn clear(&mut self) -> Result<()> {
        assert_memory_is_bounded(&self.gate, 0)?;
        self.gate.set("mode=observe")?;
        self.gate.wait_until_idle()?;
        self.bystander.is_served()
    }
}

#[test]
fn waiters_in_a_lane() -> Result<()> {
    let mut jam = Jam::new()?;
    let status = jam.fill(Sources::One, WAITERS_IN_A_LANE + 2000)?;
    let most = usize::from(WAITERS_IN_A_LANE);
    assert!((most - 100..most + 100).contains(&status.parked_connections), "{status:?}");
    assert!(failed_open(&status, "table_full") > 0, "{status:?}");
    jam.clear()
}

#[test]
fn parked_bytes() -> Result<()> {
    const PADDING: usize = 30_000;
    // Elastic requests wait whatever they cost, so these sessions need no history.
    let mut jam = Jam::with("elastic = true")?;
    for host in [&jam.lab.network.server, &jam.lab.network.client] {
        host.run("ip link set eth0 mtu 65000")?;
    }
    let sessions = |count| (0..count).map(|_| jam.lab.connect()).collect::<Result<Vec<_>>>();
    let (mut blockers, mut senders) = (sessions(2)?, sessions(PARKED_BYTES / PADDING + 40)?);
    for blocker in &mut blockers {
        blocker.send(&[Request::Simple(&jam.lab.cpu_query(HANG))])?;
    }
    let query = format!("SELECT length('{}')", "x".repeat(PADDING));
    for sender in &mut senders {
        sender.send(&[Request::Simple(&query)])?;
        // The ring has room for few of this size.
        thread::sleep(ms(1));
    }
    let status = jam
        .gate
        .wait_until("the bytes are too many", |status| failed_open(status, "table_full") > 0)?;
    // Those that are still in the ring count as waiters too.
    assert!(status.waiting_requests * PADDING < PARKED_BYTES * 21 / 20, "{status:?}");
    jam.clear()?;
    for sender in &mut senders {
        assert_eq!(sender.reply()?, [PADDING.to_string()]);
    }
    Ok(())
}

#[test]
fn valves() -> Result<()> {
    let mut jam = Jam::new()?;
    let status = jam.fill(Sources::Many, VALVES + 2000)?;
    assert!(status.parked_connections > VALVES.into(), "{status:?}");
    // The count is published once a tick.
    wait::until("all beyond the limit have shared a valve", || {
        let parked = jam.gate.status()?.parked_connections;
        let shared = jam.gate.metrics()?.sum("dbweir_valve_overflows_total")? as usize;
        // The bystander has a valve too.
        Ok((0..=1).contains(&(shared + usize::from(VALVES)).wrapping_sub(parked)))
    })?;
    jam.clear()
}

/// A running daemon empties both too fast, so it is paused. Until its heartbeat is stale, SYNs
/// fill the ring, and then their half of the table as holders.
#[test]
fn the_ring_and_the_records() -> Result<()> {
    let mut jam = Jam::new()?;
    let mut flood = Flood::new(&jam.lab, Sources::One, RECORDS)?;
    wait::until("the ring and the table have been full", || {
        jam.gate.wait_until_idle()?;
        jam.gate.daemon.signal(Signal::SIGSTOP)?;
        flood.send(RECORDS.into())?;
        jam.bystander.is_served()?;
        jam.gate.daemon.signal(Signal::SIGCONT)?;
        let status = jam.gate.status()?;
        Ok(failed_open(&status, "ring_full") > 0 && failed_open(&status, "table_full") > 0)
    })?;
    jam.clear()
}
