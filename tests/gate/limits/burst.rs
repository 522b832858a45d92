//! Ten thousand clients at the same moment.

use std::thread;

use anyhow::Result;
use lab::{Lab, wait};

use super::{Bystander, assert_memory_is_bounded};
use crate::support::{burst, failed_open, ms};

const ATTEMPTS: usize = 10_000;

#[test]
fn every_attempt_is_answered_or_refused() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let mut bystander = Bystander::new(&lab)?;
    let clients = burst(&lab, ATTEMPTS, lab.cpu_query(ms(5)));
    wait::until("every attempt has ended", || {
        bystander.is_served()?;
        thread::sleep(ms(100));
        Ok(clients.so_far().total().offered == ATTEMPTS)
    })?;
    let (clients, status) = (clients.finish()?.total(), gate.wait_until_idle()?);

    assert!(status.parked_connections > ATTEMPTS / 2 && clients.answered > 0, "{status:?}");
    // Beyond the refuser's room it resets, and beyond its budget the kernel does.
    let ways = ["reset", "Broken pipe", "Connection refused"];
    let is_reset = |error: &String| ways.iter().any(|way| error.contains(way));
    assert!(clients.errors.keys().all(is_reset), "{:?}", clients.errors);
    assert!(clients.failed() <= status.shed_by_reset, "{:?}: {status:?}", clients.errors);
    assert_eq!(failed_open(&status, "stale_heartbeat"), 0);
    assert_memory_is_bounded(&gate, 0)
}
