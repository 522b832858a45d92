//! Gives a SYN or a request a slot, or a place in line. Ingress runs this, and so does the simulator.

use crate::{
    origin::{Origin, Treatment},
    record::{Awaits, State},
    segment::Seq,
    slots::Lane,
    stats::{FailOpen, Stats},
    table::{Entry, MAX_WAITERS_IN_LANE, Stance, Table},
    time::Nanos,
};

/// What a hook works with. The clock is read only when needed, and most requests do not.
pub trait Env {
    fn table(&self) -> &Table;
    fn stats(&self) -> &Stats;
    fn now(&self) -> Nanos;
    /// Tells the daemon that this task's weight may have to change.
    fn reweigh(&self, pid: u32);
}

/// A record for a would-be holder. None when the gate must not count on the daemon.
pub fn claim(env: &impl Env, lane: Lane, hint: u64, awaits: Awaits) -> Option<Entry<'_>> {
    let now = env.now();
    if env.table().is_stale(now) {
        env.stats().failed_open(FailOpen::StaleHeartbeat);
        return None;
    }
    let Some(entry) = env.table().claim(lane, hint, now) else {
        env.stats().failed_open(FailOpen::TableFull);
        return None;
    };
    entry.record.touch(awaits, now);
    Some(entry)
}

/// Whether a SYN that has no record is to get a reset, without the daemon. `dice` is random.
pub fn is_rejected(env: &impl Env, origin: Origin, dice: u16) -> bool {
    let table = env.table();
    let rejected = table.rejects().hits(origin.client, dice)
        && table.treatment(origin.class) == Treatment::Usual
        && !table.is_stale(env.now());
    env.stats().rejected[origin.class.index()].add(rejected.into());
    rejected
}

/// Counts a new connection, and claims its record.
pub fn offer(env: &impl Env, origin: Origin, syn: Seq) -> Option<Entry<'_>> {
    env.stats().offered[origin.class.index()].add(1);
    let count = env.table().slots(Lane::Newcomers).count();
    if count.holders + count.waiters >= MAX_WAITERS_IN_LANE {
        env.stats().failed_open(FailOpen::TableFull);
        return None;
    }
    let entry = claim(env, Lane::Newcomers, syn.0.into(), Awaits::Client)?;
    entry.record.syn_seq.set(syn.0.into());
    Some(entry)
}

/// Makes a claimed record a holder, if it need not wait.
pub fn take_slot(env: &impl Env, entry: &Entry, origin: Origin) -> bool {
    if env.table().treatment(origin.class) == Treatment::Bypass {
        entry.shift(State::Holding)
    } else {
        entry.try_take()
    }
}

/// The same for a SYN. Once the server has few connections left, only the daemon lets one in.
pub fn take_newcomers_slot(env: &impl Env, entry: &Entry, origin: Origin) -> bool {
    let table = env.table();
    let may_pass =
        !table.watermark().is_reached() || table.treatment(origin.class) == Treatment::Bypass;
    may_pass && take_slot(env, entry, origin)
}

/// Whether a record that has no slot is to be parked. If not, it now holds one over the limit.
pub fn must_wait(env: &impl Env, entry: &Entry, origin: Origin) -> bool {
    let (stance, stats, class) = (env.table().stance(), env.stats(), origin.class.index());
    if matches!(stance, Stance::Observing | Stance::ObservingOverload) {
        let at_risk = stance == Stance::ObservingOverload && entry.lane() == Lane::Newcomers;
        stats.would_wait[class].add(1);
        stats.at_risk[class].add(at_risk.into());
        entry.shift(State::Holding);
        false
    } else if entry.slots().count().waiters >= MAX_WAITERS_IN_LANE {
        overflow(env, entry, FailOpen::TableFull);
        false
    } else {
        true
    }
}

/// Whether a new connection that cannot wait is refused rather than let in. The room beyond the
/// limit is for a few such clients beside a storm that is not theirs.
pub fn must_refuse(env: &impl Env, entry: &Entry, origin: Origin) -> bool {
    entry.lane() == Lane::Newcomers
        && env.table().stance() == Stance::Shedding
        && env.table().treatment(origin.class) != Treatment::Patient
        && entry.slots().is_twice_full()
}

/// Makes a claimed record a holder over the limit.
pub fn overflow(env: &impl Env, entry: &Entry, reason: FailOpen) {
    env.stats().failed_open(reason);
    entry.shift(State::Holding);
}

/// Makes a claimed record a waiter. True if the daemon must be woken: behind other waiters, this
/// one can wait for a freed slot or for the daemon's next round.
pub fn join_line(entry: &Entry) -> bool {
    entry.shift(State::Waiting);
    entry.slots().count().waiters <= 1 || entry.slots().can_grant()
}

/// Frees the record of a client that has given its handshake up. True if the daemon must be woken.
pub fn withdraw(env: &impl Env, entry: &Entry) -> bool {
    let was_kept_waiting = entry.record.was_kept_waiting();
    let freed = entry.shift(State::Free);
    env.stats().left.add((freed && was_kept_waiting).into());
    freed && entry.slots().can_grant()
}

/// A segment that was parked has come again: the client's retransmission, or the replay. True if
/// it is to be dropped.
pub fn is_still_parked(env: &impl Env, entry: &Entry) -> bool {
    let now = env.now();
    match entry.state() {
        State::Waiting if entry.may_keep_waiting(now) => return true,
        State::Waiting if entry.end_wait(State::Holding, now) => {
            let stale = env.table().is_stale(now);
            let reason = if stale { FailOpen::StaleHeartbeat } else { FailOpen::LongestWait };
            env.stats().failed_open(reason);
        }
        State::Granted => drop(entry.shift(State::Holding)),
        _ => {}
    }
    false
}
