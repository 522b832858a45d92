//! When replays go missing, the gate stops parking and says why.

use anyhow::Result;
use lab::{Lab, gate::Gate, network::Awkward, wait};

use crate::support::{
    assert_all_answered, burst, busy_pool, failed_open, gate_with_one_slot, ms, pacing_gate,
};

fn breaker_opens(gate: &mut Gate) -> Result<()> {
    let status = gate.wait_until("the breaker opens", |status| status.breaker.is_some())?;
    assert!(status.breaker.as_ref().is_some_and(|why| why.contains("replay")), "{status:?}");
    assert!(!status.parking_requests, "{status:?}");
    assert_eq!(gate.metrics()?.sum("dbweir_breaker_open")?, 1.0);
    gate.daemon.wait_for_log("replays went missing")
}

#[test]
fn lost_logins_open_it() -> Result<()> {
    let mut lab = Lab::start()?;
    Awkward::BlockedReplays.set_up(&mut lab)?;
    let mut gate = gate_with_one_slot(&lab)?;
    // A trial at the start warns of it, before any client has waited.
    gate.daemon.wait_for_log("is lost")?;
    let logins = burst(&lab, 30, lab.cpu_query(ms(10)));
    breaker_opens(&mut gate)?;
    assert_all_answered(&logins.finish()?.total());
    Ok(())
}

#[test]
fn lost_requests_open_it_until_replays_work_again() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut gate = pacing_gate(&lab)?;
    let pool = busy_pool(&lab, &gate)?;
    Awkward::BlockedReplays.set_up(&mut lab)?;
    breaker_opens(&mut gate)?;
    wait::until("lost replays are counted, though retransmissions stood in for them", || {
        let counted = failed_open(&gate.status()?, "replay_missed") as u64;
        // One that comes within milliseconds of the grant may only have overtaken the replay.
        let lost = Awkward::BlockedReplays.occurrences(&lab)?.unwrap_or_default();
        Ok((lost * 3 / 4..=lost).contains(&counted))
    })?;

    lab.network.server.clear_rules()?;
    gate.wait_until("the gate parks again", |status| {
        status.breaker.is_none() && status.waiting_requests >= 8
    })?;
    pool.stop()?;
    Ok(())
}
