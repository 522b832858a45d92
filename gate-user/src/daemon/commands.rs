//! One gate's work on Redis's commands, each tick: count what they cost, and mark the slow ones.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use gate_common::{
    commands::{COSTS, Cost},
    table::Table,
    time::Nanos,
    wire::redis::Name,
    word::Word,
};

use crate::{
    activity::{Activity, Client, Sample, State},
    admission::{
        Load,
        turns::{Observation, Runs, SAMPLE_EVERY, Turns, Watch},
    },
    kernel::table::Mark,
    servers::redis::Command,
};

/// A cost gives its place up after so many watched ticks without a run. A command that waits its
/// longest is not forgotten meanwhile.
const MEMORY_TICKS: u32 = 50;
/// After an I/O thread has read a request, nothing is watched for so many ticks.
const BLIND_TICKS: u32 = 100;
const IO_THREADS: &str = "the server's I/O threads read its requests";

pub struct Commands {
    thread: u32,
    turns: Turns,
    /// Of the tick that is under way.
    watch: Watch,
    costs: HashMap<usize, Counted>,
    /// Of requests, waits and foreign reads.
    marks: [Mark; 3],
    blind_for: u32,
}

#[derive(Default)]
struct Counted {
    marks: [Mark; 2],
    /// With that of a run which is under way.
    cpu: Nanos,
    runs: Runs,
    idle_ticks: u32,
}

fn totals(table: &Table) -> [u64; 3] {
    let it = table.commands();
    let requests = table.sum(|stats| &stats.requests);
    [requests, it.waited_nanos.get(), it.foreign_reads.get()]
}

fn address(cost: &Cost) -> IpAddr {
    let [high, low] = cost.address.each_ref().map(|half| u128::from(half.get()));
    Ipv6Addr::from(high << 64 | low).to_canonical()
}

fn release(id: &Word, cost: &Cost) {
    let words =
        [&cost.takes_turns, &cost.runs, &cost.slow_runs, &cost.cpu_nanos, &cost.name[0], id];
    words.into_iter().for_each(|word| word.set(0));
}

impl Commands {
    /// `thread` is the one that runs them.
    pub fn new(table: &Table, thread: u32) -> Self {
        table.commands().watch(0, thread);
        table.commands().costs.taken().for_each(|entry| release(&entry.id, &entry.value));
        let (turns, watch, costs) = Default::default();
        Self { thread, turns, watch, costs, marks: totals(table).map(Mark), blind_for: 0 }
    }

    pub fn tick(&mut self, table: &Table, load: &Load, now: Nanos) -> Activity {
        let totals = totals(table);
        let [requests, waited, foreign_reads] =
            [0, 1, 2].map(|at| self.marks[at].advance(totals[at]));
        self.blind_for =
            if foreign_reads > 0 { BLIND_TICKS } else { self.blind_for.saturating_sub(1) };
        let mut activity = Activity { lacks_applications: true, ..Activity::default() };
        let (slow, others) = match self.watch {
            Watch::Off => (Duration::ZERO, 0),
            _ => self.count(table, now, &mut activity.samples),
        };
        let seen = Observation { elapsed: load.elapsed, ran: load.ran, requests, slow, others };
        let mut watch = self.turns.tick(&seen);
        if self.blind_for > 0 {
            (watch, self.turns) = (Watch::Off, Turns::default());
            activity = Activity { unreadable: Some(IO_THREADS.into()), ..Activity::default() };
        }
        if (watch == Watch::Off) != (self.watch == Watch::Off) {
            table.commands().watch(if watch == Watch::Off { 0 } else { now.0 }, self.thread);
        }
        self.watch = watch;
        for (&place, counted) in &self.costs {
            let cost = &table.commands().costs.at(place).value;
            let takes_turns =
                self.turns.are_needed && counted.runs.are_slow() && command(cost).may_wait;
            cost.takes_turns.set(takes_turns.into());
        }
        // A thread that is merely busy has a queue too, which is nobody's fault.
        activity.queued =
            Duration::from_nanos(if self.turns.slow_ones_fill_it() { waited } else { 0 });
        activity
    }

    /// Gives the CPU time of slow commands since the last tick, and how many others have run.
    fn count(&mut self, table: &Table, now: Nanos, samples: &mut Vec<Sample>) -> (Duration, u64) {
        let (commands, mut slow, mut others) = (table.commands(), Duration::ZERO, 0);
        let running = table.tasks().get(self.thread).and_then(|it| commands.running(it.cpu(now)));
        let weight = if self.watch == Watch::Sample { SAMPLE_EVERY } else { 1 };
        for (place, entry) in (0..COSTS).map(|place| (place, commands.costs.at(place))) {
            let cost = &entry.value;
            if entry.id.get() == 0 {
                continue;
            }
            let counted = self.costs.entry(place).or_default();
            let so_far = running.filter(|&(it, _)| it == place).map(|(_, cpu)| cpu);
            let total = Nanos(cost.cpu_nanos.get() + so_far.unwrap_or_default().0).max(counted.cpu);
            let cpu = total.since(std::mem::replace(&mut counted.cpu, total)).duration();
            let runs = counted.marks[0].advance(cost.runs.get());
            counted.runs.update(runs, counted.marks[1].advance(cost.slow_runs.get()));
            counted.idle_ticks = if cpu.is_zero() { counted.idle_ticks + weight } else { 0 };
            if counted.runs.are_slow() {
                slow += cpu;
            } else {
                others += runs;
            }
            if counted.idle_ticks > MEMORY_TICKS {
                release(&entry.id, cost);
                self.costs.remove(&place);
            } else if !cpu.is_zero() {
                samples.push(Sample {
                    pid: self.thread,
                    client: Client { address: Some(address(cost)), ..Client::default() }.into(),
                    shape: command(cost).shape.clone(),
                    class: 0,
                    state: if so_far.is_some() { State::Running } else { State::Done },
                    cpu: cpu * weight,
                });
            }
        }
        (slow, others)
    }
}

fn command(cost: &Cost) -> &'static Command {
    Command::named(Name(cost.name.each_ref().map(Word::get)))
}
