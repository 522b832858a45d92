//! Goes through the table for what no event announces: lapsed leases and missed replays.

use std::time::Duration;

use gate_common::{
    record::{Awaits, State},
    slots::Lane,
    stats::FailOpen,
    table::{Entry, STEER_FOR, Table},
    time::Nanos,
};

use crate::admission::{Gate, Holder, Lapse, Sleep};

/// A replay normally arrives within the call that sends it.
const REPLAY_MISSED_AFTER: Duration = Duration::from_millis(200);
/// By then a lapsed holder is a long query like any other, or its connection was never accepted.
const FORGET_LAPSED_AFTER: Duration = Duration::from_secs(10);
/// Bounds the reads of `/proc` in one sweep. Holders beyond it wait for the next.
const MAX_LOOKUPS: u32 = 32;

/// Frees a record whose replay did not arrive. The client's retransmission takes its place.
pub fn missed(entry: &Entry, table: &Table) -> bool {
    let freed = entry.shift(State::Free);
    if freed {
        table.stats(0).failed_open(FailOpen::ReplayMissed);
    }
    freed
}

/// Frees the slots that should not count any more. Gives the newcomers that work on without one.
pub fn sweep<T>(
    table: &Table,
    gate: &Gate<T>,
    sleep: impl Fn(u32) -> Option<Sleep>,
    now: Nanos,
) -> u32 {
    let (mut lookups, mut lapsed_newcomers) = (0, 0);
    for entry in table.entries() {
        let record = entry.record;
        let (age, quiet) = (now.since(record.since()).duration(), now.since(record.active()));
        let awaits_client = record.awaits() == Awaits::Client;
        match entry.state() {
            State::Holding => {
                let holder = Holder {
                    lane: entry.lane(),
                    held: age,
                    quiet: quiet.duration(),
                    awaits_client,
                };
                let lapse = gate.judge(holder, || {
                    // The longer it has been found awake, the less often it is asked.
                    let is_due = now.since(Nanos(record.checked.get())).0 >= quiet.0 / 3;
                    let pid = record.backend().filter(|_| is_due && lookups < MAX_LOOKUPS)?;
                    lookups += 1;
                    record.checked.set(now.0);
                    sleep(pid)
                });
                let Some(lapse) = lapse else { continue };
                let to = if lapse == Lapse::Idle { State::Free } else { State::Lapsed };
                let has_lapsed = entry.lapse(to, table.stats(0), now) && to == State::Lapsed;
                lapsed_newcomers += u32::from(has_lapsed && entry.lane() == Lane::Newcomers);
            }
            State::Lapsed if awaits_client || age >= FORGET_LAPSED_AFTER => {
                entry.shift(State::Free);
            }
            State::Lapsed => lapsed_newcomers += u32::from(entry.lane() == Lane::Newcomers),
            State::Granted | State::Shed if age >= REPLAY_MISSED_AFTER => {
                missed(&entry, table);
            }
            State::Steered if age >= STEER_FOR.duration() => drop(entry.shift(State::Free)),
            _ => {}
        }
    }
    lapsed_newcomers
}
