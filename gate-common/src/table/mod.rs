//! The memory that the kernel side and the daemon share, and the only ways to change it.
//!
//! A lane's count is the sum of its records' weights. Every change adds the new weight, swaps the
//! record's tag, and then takes back the old weight, or the new one if it lost the swap. So the
//! count may be high for an instant, but it is never low and it cannot drift.

use crate::{
    commands::Commands,
    headroom::Watermark,
    held::Held,
    origin::{CLASSES, ClassId, Match, Treatment},
    record::{Record, RecordId, State, Tag},
    rejects::Rejects,
    slots::{Lane, Slots},
    stats::{Stats, opaque},
    task::Tasks,
    time::Nanos,
    wire::Protocol,
    word::Word,
};

/// The most waiters and holders, together, that a gate can know of.
pub const RECORDS: usize = 1 << 15;
/// The most that may wait in one lane. For newcomers it counts holders too, so that a SYN flood
/// leaves records for requests.
pub const MAX_WAITERS_IN_LANE: u32 = RECORDS as u32 / 2;
/// Rows of statistics. CPUs beyond this many share rows.
pub const STATS_ROWS: usize = 256;
/// Without a heartbeat for this long, the kernel side passes everything.
pub const STALE_AFTER: Nanos = Nanos::millis(500);
/// Each new connection reads the heartbeat, so it is written no more often than this.
const MIN_BEAT: Nanos = Nanos::millis(10);
/// How long a shed connection's tuple is steered to the refuser, unless it is accepted sooner.
pub const STEER_FOR: Nanos = Nanos::millis(1_500);
const ETHERNET_MTU: u32 = 1500;
const SMALL_ONLY_FOR: Nanos = Nanos::millis(600_000);

/// What becomes of a segment that finds no slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stance {
    Enforcing,
    /// The same, during an overload.
    Shedding,
    /// It is counted, and passes.
    Observing,
    /// The same, during what an enforcing gate would call an overload.
    ObservingOverload,
}

/// Which requests need a slot, beside those of elastic classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pacing {
    #[default]
    Off,
    /// The one that follows a bare BEGIN, before its transaction holds any lock.
    Transactions,
    /// Each that is sent outside a transaction.
    All,
}

/// The low half of a class's word is its place in the config, kept so that zero is none.
const TREATMENT_SHIFT: u32 = 32;
const ELASTIC: u64 = 1 << 40;

/// A cache line of its own, for what is written often. Beside words that every packet reads, each
/// write would take those from every CPU.
#[repr(C, align(64))]
struct Apart<T>(T);

#[repr(C)]
struct Greetings {
    unanswered_since: Word,
    last: Word,
}

/// All zeroes is an empty table with a stale heartbeat.
#[repr(C)]
pub struct Table {
    heartbeat: Apart<Word>,
    greetings: Apart<Greetings>,
    stance: Word,
    protocol: Word,
    declines_tls: Word,
    checks_logins_until: Word,
    probe_resting: Word,
    small_only_until: Word,
    pacing: Word,
    yielding: Word,
    announces_starts: Word,
    /// Changes whenever the classes do.
    class_epoch: Word,
    classes: [Word; CLASSES],
    rows: Word,
    watermark: Watermark,
    lanes: [Slots; Lane::COUNT],
    /// One bit per record in use, so that a sweep visits only those.
    claimed: [Word; RECORDS / 64],
    records: [Record; RECORDS],
    stats: [Stats; STATS_ROWS],
    held: Held,
    rejects: Rejects,
    tasks: Tasks,
    commands: Commands,
}

/// A record as it was when somebody looked. Changes through it fail if it has changed since.
#[derive(Clone, Copy)]
pub struct Entry<'t> {
    pub id: RecordId,
    pub record: &'t Record,
    tag: Tag,
    table: &'t Table,
}

impl Table {
    pub fn beat(&self, now: Nanos) {
        if now.since(Nanos(self.heartbeat.0.get())) >= MIN_BEAT {
            self.heartbeat.0.set(now.0);
        }
    }

    /// Makes the heartbeat stale at once.
    pub fn stop(&self) {
        self.heartbeat.0.set(0);
    }

    pub fn is_stale(&self, now: Nanos) -> bool {
        now.since(Nanos(self.heartbeat.0.get())) > STALE_AFTER
    }

    /// Notes that a new connection is ready for the database to accept.
    pub fn asked(&self, now: Nanos) {
        self.greetings.0.unanswered_since.compare_exchange(0, now.0);
    }

    /// Notes that the database took up a new connection.
    pub fn answered(&self) {
        self.greetings.0.unanswered_since.set(0);
    }

    /// Notes the database's first words on a new connection.
    pub fn greeted(&self, now: Nanos) {
        self.answered();
        self.greetings.0.last.set(now.0);
    }

    pub fn since_greeting(&self, now: Nanos) -> Nanos {
        now.since(Nanos(self.greetings.0.last.get()))
    }

    /// How long the database has left every new connection unanswered.
    pub fn silence(&self, now: Nanos) -> Nanos {
        match self.greetings.0.unanswered_since.get() {
            0 => Nanos(0),
            since => now.since(Nanos(since)),
        }
    }

    pub fn set_stance(&self, stance: Stance) {
        self.stance.set(stance as u64);
    }

    pub fn stance(&self) -> Stance {
        match self.stance.get() {
            0 => Stance::Enforcing,
            1 => Stance::Shedding,
            2 => Stance::Observing,
            _ => Stance::ObservingOverload,
        }
    }

    /// Asks to be shown each plaintext login before the server is.
    pub fn check_logins_until(&self, until: Nanos) {
        self.checks_logins_until.set(until.0);
    }

    pub fn checks_logins(&self, now: Nanos) -> bool {
        now.0 < self.checks_logins_until.get() && !self.declines_tls()
    }

    pub fn set_pacing(&self, pacing: Pacing) {
        self.pacing.set(pacing as u64);
    }

    pub fn pacing(&self) -> Pacing {
        match self.pacing.get() {
            0 => Pacing::Off,
            1 => Pacing::Transactions,
            _ => Pacing::All,
        }
    }

    /// Asks to be told of each statement that turns long.
    pub fn set_yielding(&self, yielding: bool) {
        self.yielding.set(yielding.into());
    }

    pub fn is_yielding(&self) -> bool {
        self.yielding.get() != 0
    }

    /// Asks to be woken whenever a task gets a CPU for a request that has not been judged.
    pub fn announce_starts(&self, wanted: bool) {
        self.announces_starts.set(wanted.into());
    }

    pub fn announces_starts(&self) -> bool {
        self.announces_starts.get() != 0
    }

    pub fn watermark(&self) -> &Watermark {
        &self.watermark
    }

    pub fn rejects(&self) -> &Rejects {
        &self.rejects
    }

    pub fn held(&self) -> &Held {
        &self.held
    }

    pub fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    pub fn commands(&self) -> &Commands {
        &self.commands
    }

    pub fn set_protocol(&self, protocol: Protocol) {
        self.protocol.set(protocol as u64);
    }

    pub fn protocol(&self) -> Protocol {
        Protocol::from_number(self.protocol.get())
    }

    /// Notes the database's answer to a client that asked for TLS.
    pub fn set_declines_tls(&self, declines: bool) {
        self.declines_tls.set(declines.into());
    }

    /// False until the database has been heard to decline.
    pub fn declines_tls(&self) -> bool {
        self.declines_tls.get() != 0
    }

    /// Notes that replies under TLS go unread by choice.
    pub fn set_probe_resting(&self, resting: bool) {
        self.probe_resting.set(resting.into());
    }

    pub fn is_probe_resting(&self) -> bool {
        self.probe_resting.get() != 0
    }

    /// Notes that a parked packet had a wrong checksum. If it was large, that may be the work of an
    /// interface that joins segments and leaves the sum stale, so for a while large ones pass.
    pub fn saw_damage(&self, size: u32, now: Nanos) {
        if size > ETHERNET_MTU {
            self.small_only_until.set(now.0 + SMALL_ONLY_FOR.0);
        }
    }

    pub fn may_park(&self, size: u32, now: Nanos) -> bool {
        size <= ETHERNET_MTU || now.0 >= self.small_only_until.get()
    }

    /// `place` is [`Match::NONE`] for the default class, and for an id that no class has.
    pub fn set_class(&self, class: ClassId, place: Match, treatment: Treatment, elastic: bool) {
        let terms = (treatment as u64) << TREATMENT_SHIFT | if elastic { ELASTIC } else { 0 };
        self.classes[class.index()].set(terms | u64::from(place.0 ^ Match::NONE.0));
    }

    pub fn place_of(&self, class: ClassId) -> Match {
        Match(self.classes[class.index()].get() as u32 ^ Match::NONE.0)
    }

    /// Of two classes that match a client, the one that comes first in the config.
    pub fn first_class(&self, one: ClassId, other: ClassId) -> ClassId {
        self.place_of(one).min(self.place_of(other)).class()
    }

    pub fn treatment(&self, class: ClassId) -> Treatment {
        match (self.classes[class.index()].get() >> TREATMENT_SHIFT) as u8 {
            1 => Treatment::Bypass,
            2 => Treatment::Patient,
            _ => Treatment::Usual,
        }
    }

    pub fn is_elastic(&self, class: ClassId) -> bool {
        self.classes[class.index()].get() & ELASTIC != 0
    }

    /// Makes each open connection look its class up again, at its next request.
    pub fn classes_changed(&self) {
        self.class_epoch.add(1);
    }

    pub fn class_epoch(&self) -> u16 {
        self.class_epoch.get() as u16
    }

    pub fn has_waiting_requests(&self) -> bool {
        self.slots(Lane::Requests).count().waiters | self.slots(Lane::Elastic).count().waiters != 0
    }

    pub fn slots(&self, lane: Lane) -> &Slots {
        &self.lanes[lane.index()]
    }

    pub fn stats(&self, cpu: u32) -> &Stats {
        &self.stats[opaque(cpu as usize) % STATS_ROWS]
    }

    pub fn set_cpus(&self, cpus: usize) {
        self.rows.set(cpus.min(STATS_ROWS) as u64);
    }

    /// The statistics of each of the host's CPUs.
    pub fn rows(&self) -> impl Iterator<Item = &Stats> {
        self.stats.iter().take(self.rows.get() as usize)
    }

    /// A counter's total over all CPUs.
    pub fn sum(&self, counter: impl Fn(&Stats) -> &Word) -> u64 {
        self.rows().map(|stats| counter(stats).get()).sum()
    }

    /// A counter's total over all CPUs and all classes.
    pub fn sum_classes(&self, counters: fn(&Stats) -> &[Word; CLASSES]) -> u64 {
        self.rows().flat_map(counters).map(Word::get).sum()
    }

    fn at(&self, index: usize) -> Entry<'_> {
        let index = opaque(index) % RECORDS;
        let record = &self.records[index];
        let tag = Tag(record.tag.get());
        record.tag.acquire();
        Entry { id: RecordId::new(index, tag.generation()), record, tag, table: self }
    }

    fn claim_bit(&self, index: usize) -> (&Word, u64) {
        (&self.claimed[opaque(index / 64) % (RECORDS / 64)], 1 << (index % 64))
    }

    /// The record that `id` names, unless it has been freed.
    pub fn find(&self, id: RecordId) -> Option<Entry<'_>> {
        if id == RecordId::NONE {
            return None;
        }
        let entry = self.at(id.index());
        (entry.id == id && entry.state() != State::Free).then_some(entry)
    }

    /// Whether it has been freed. One that is still being filled in has not.
    pub(crate) fn is_gone(&self, id: RecordId) -> bool {
        self.at(id.index()).id != id
    }

    /// Every record in use.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let words = self.claimed.iter().map(Word::get).enumerate().filter(|(_, bits)| *bits != 0);
        words
            .flat_map(|(word, bits)| {
                (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| word * 64 + bit)
            })
            .map(|index| self.at(index))
            .filter(|entry| entry.state() != State::Free)
    }

    /// Claims a record, which must then be put in some state. A caller that passes the same `hint`
    /// each time tends to get the same record, still in its cache.
    pub fn claim(&self, lane: Lane, hint: u64, now: Nanos) -> Option<Entry<'_>> {
        let mut probe = hint;
        for _ in 0..12 {
            probe = probe.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let index = (probe >> 40) as usize % RECORDS;
            let (word, bit) = self.claim_bit(index);
            if word.or(bit) & bit == 0 {
                let generation = self.at(index).tag.generation() + 1;
                self.at(index).record.tag.set(Tag::new(generation, lane).0);
                let entry = self.at(index);
                entry.record.restart(now);
                entry.record.clear();
                return Some(entry);
            }
            // Callers with one hint must not all walk the same records.
            probe ^= now.0;
        }
        None
    }
}

impl Entry<'_> {
    pub fn state(&self) -> State {
        self.tag.state()
    }

    pub fn lane(&self) -> Lane {
        self.tag.lane()
    }

    pub fn slots(&self) -> &Slots {
        self.table.slots(self.lane())
    }

    /// Makes a claimed record a holder, if a slot is free and nobody waits for it.
    pub fn try_take(&self) -> bool {
        self.slots().try_take()
            && self.record.tag.compare_exchange(self.tag.0, self.tag.with(State::Holding).0)
    }

    /// Changes the record's state, and its lane's count with it. False if it had changed already.
    pub fn shift(&self, to: State) -> bool {
        let count = &self.slots().count;
        // A count that was high for an instant could hide a freed slot from whoever freed it.
        let (old, new) = (self.state().weight(), to.weight());
        let (old, new) = if old == new { (0, 0) } else { (old, new) };
        if new != 0 {
            count.add(new);
        }
        let won = self.record.tag.compare_exchange(self.tag.0, self.tag.with(to).0);
        let excess = if won { old } else { new };
        if excess != 0 {
            count.sub(excess);
        }
        if won && to == State::Free {
            let (word, bit) = self.table.claim_bit(self.id.index());
            word.sub(bit);
        }
        won
    }

    /// Ends a wait. Fails if the record is not waiting any more.
    pub fn end_wait(&self, to: State, now: Nanos) -> bool {
        if self.state() != State::Waiting {
            return false;
        }
        self.record.end_wait(now);
        self.shift(to)
    }

    /// Ends a hold before the work is done.
    pub fn lapse(&self, to: State, stats: &Stats, now: Nanos) -> bool {
        let hold = now.since(self.record.since());
        let won = self.shift(to);
        if won {
            stats.held(hold);
            stats.lapses[self.lane().index()].add(1);
        }
        won
    }

    /// Frees the record, whatever its state, because its request or its connection is over.
    /// True if that left a slot to grant, so that the daemon must be woken.
    pub fn finish(&self, stats: &Stats, now: Nanos) -> bool {
        let hold = now.since(self.record.since());
        // The daemon changes a record at most twice in a row: granted, then lapsed.
        let mut entry = *self;
        for _ in 0..3 {
            if entry.shift(State::Free) {
                if entry.state() == State::Holding {
                    stats.held(hold);
                }
                if matches!(entry.state(), State::Holding | State::Lapsed) {
                    let finished = stats.finished(self.lane());
                    finished.nanos.add(hold.0);
                    finished.count.add(1);
                }
                // The kernel side sees the elastic lane as closed.
                let is_elastic = self.lane() == Lane::Elastic;
                return self.slots().can_grant()
                    || (is_elastic && self.slots().count().waiters > 0);
            }
            let Some(changed) = self.table.find(self.id) else { break };
            entry = changed;
        }
        false
    }

    /// Whether a waiter's retransmission should be dropped too. If not, the daemon is hung or
    /// late, and the kernel side lets the waiter in by itself.
    pub fn may_keep_waiting(&self, now: Nanos) -> bool {
        let overdue = now.since(self.record.since()).since(self.lane().longest_wait());
        !self.table.is_stale(now) && overdue < STALE_AFTER
    }
}

#[cfg(test)]
pub(crate) mod tests;
