//! Turns the kernel side's running totals into one tick's [`Observation`].

use std::time::Duration;

use gate_common::{
    origin::ClientId,
    slots::Lane,
    stats::{FailOpen, Stats},
    table::Table,
    time::Nanos,
    word::Word,
};

use crate::{
    admission::{Arrivals, Contenders, Handshakes, Load, Observation, Replays, Slotted},
    kernel::table::Mark,
};

/// What the watch thread has found out about the database's tasks during a tick.
#[derive(Clone)]
pub struct Reading {
    pub load: Load,
    pub disk: Option<Load>,
    pub contenders: Contenders,
    pub blocked: u32,
    pub elastic_share: f64,
    pub cancels_work: bool,
    pub spared: Option<Vec<ClientId>>,
    pub hooks_moved: bool,
}

/// The totals at the last observation, in the order in which it reads them.
#[derive(Default)]
pub struct Counters {
    marks: Vec<Mark>,
    elastic_nanos: Mark,
    replays_sent: u64,
    damaged: u64,
}

impl Counters {
    pub fn replay_sent(&mut self) {
        self.replays_sent += 1;
    }

    /// A copy that was damaged counts as missed, but says nothing of whether replays get through.
    pub fn copy_damaged(&mut self) {
        self.damaged += 1;
    }

    /// The CPU time of elastic requests since the last call.
    pub fn elastic_cpu(&mut self, table: &Table) -> Duration {
        Duration::from_nanos(self.elastic_nanos.advance(table.sum(|stats| &stats.elastic_nanos)))
    }

    /// `holders` are counted before the sweep, since those that it lapses did use their slots.
    pub fn observe(
        &mut self,
        table: &Table,
        reading: Reading,
        holders: [u32; Lane::COUNT],
        lapsed_newcomers: u32,
        now: Nanos,
    ) -> Observation {
        let mut before = std::mem::take(&mut self.marks).into_iter();
        let mut since = |total| {
            self.marks.push(Mark(total));
            before.next().unwrap_or_default().advance(total)
        };
        let offered = since(table.sum_classes(|stats| &stats.offered));
        let rejected = since(table.sum_classes(|stats| &stats.rejected));
        let would_wait = since(table.sum_classes(|stats| &stats.would_wait));
        let mut grown = |counter: &dyn Fn(&Stats) -> &Word| since(table.sum(counter));
        let newcomers = table.slots(Lane::Newcomers).count();
        let missed = grown(&|stats| &stats.fail_open[FailOpen::ReplayMissed as usize]);
        Observation {
            arrivals: Arrivals {
                offered,
                rejected,
                established: grown(&|stats| &stats.established),
                left: grown(&|stats| &stats.left),
                unparked: would_wait
                    + [FailOpen::Unreplayable, FailOpen::TimeWait]
                        .map(|why| grown(&|stats| &stats.fail_open[why as usize]))
                        .iter()
                        .sum::<u64>(),
                waiters: newcomers.waiters,
                in_service: newcomers.holders + lapsed_newcomers,
            },
            handshakes: Handshakes {
                begun: grown(&|stats| &stats.handshakes_begun),
                completed: grown(&|stats| &stats.handshakes_completed),
                reset: grown(&|stats| &stats.handshakes_reset),
            },
            replays: Replays {
                sent: std::mem::take(&mut self.replays_sent),
                missed: missed.saturating_sub(std::mem::take(&mut self.damaged)),
                hooks_moved: reading.hooks_moved,
            },
            lanes: std::array::from_fn(|lane| Slotted {
                holders: holders[lane],
                finished: grown(&|stats| &stats.finished[lane].count),
                held: Duration::from_nanos(grown(&|stats| &stats.finished[lane].nanos)),
                lapses: grown(&|stats| &stats.lapses[lane]),
            }),
            statements: grown(&|stats| &stats.turns),
            load: reading.load,
            disk: reading.disk,
            contenders: reading.contenders,
            blocked: reading.blocked,
            elastic_share: reading.elastic_share,
            cancels_work: reading.cancels_work,
            spared: reading.spared,
            silence: table.silence(now).duration(),
            since_greeting: table.since_greeting(now).duration(),
        }
    }
}
