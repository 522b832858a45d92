//! One run of a drill: a calm, then the outage, of which the later part is judged.

use std::{
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Clients, Connections, Report, RunningLoad},
    hosts::Guest,
    peers::{FIRST_ROLE, SECOND_ROLE},
    wire::Destination,
};

use super::{defence::Defence, outages::Drill};
use crate::{bad_query::DEADLINE, table};

const CALM: Duration = Duration::from_millis(700);
const JUDGED: Duration = Duration::from_millis(2000);
/// A bound on loads that are ended when the run is.
pub const MAX_SPAN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Who {
    Application,
    /// It has another role, and another host unless there is a pooler.
    Other,
}

pub struct Stage<'l> {
    pub lab: &'l Lab,
    /// The most of the drill's limiting request that can be answered in a second.
    pub capacity: f64,
    other: &'l Guest,
    drill: &'l Drill,
    port: u16,
    seed: u64,
    log: bool,
    outage: Instant,
}

pub fn play(
    lab: &mut Lab,
    other: &Guest,
    drill: &Drill,
    defence: Defence,
    seed: u64,
    log: bool,
) -> Result<f64> {
    // No backlog or abandoned statement of one run may reach into the next.
    lab.restart()?;
    let capacity = (drill.measure)(lab)?;
    let standing = defence.raise(lab, drill.has_pooler)?;
    if log {
        println!("{}, {defence}, capacity {capacity:.0}", drill.name);
    }
    let (port, outage) = (standing.port, Instant::now());
    let mut stage = Stage { lab, capacity, other, drill, port, seed, log, outage };
    Ok((drill.play)(&mut stage)?.min(1.0))
}

impl Stage<'_> {
    pub fn clients(&self, who: Who) -> (&Clients, Destination) {
        let mut target = self.lab.target();
        target.address.set_port(self.port);
        target.user = if who == Who::Other { SECOND_ROLE } else { FIRST_ROLE }.into();
        let is_apart = who == Who::Other && !self.drill.has_pooler;
        (if is_apart { self.other.clients() } else { &self.lab.clients }, target.into())
    }

    pub fn pool(&self, who: Who, size: usize) -> Connections {
        let (clients, destination) = self.clients(who);
        Connections::pool_of_up_to(clients, destination, size)
    }

    pub fn unpooled(&self, who: Who) -> Connections {
        let (clients, destination) = self.clients(who);
        Connections::unpooled(clients, destination)
    }

    /// Each stream has arrivals of its own, which are the same behind each defence.
    pub fn steady(&mut self, per_second: f64) -> Arrivals {
        self.seed = self.seed.wrapping_mul(31) + 1;
        Arrivals::Poisson { per_second, span: MAX_SPAN, seed: self.seed }
    }

    /// Returns when the outage is to begin.
    pub fn pass_the_calm(&mut self) {
        thread::sleep(CALM);
        self.outage = Instant::now();
    }

    /// The share of the judged requests that were answered in time.
    pub fn in_time(&self, load: RunningLoad) -> f64 {
        let (report, window) = self.finish(load, DEADLINE);
        let clients = report.summary(window);
        clients.answered as f64 / clients.offered as f64
    }

    /// The answers in time, against `most` a second.
    pub fn goodput(&self, load: RunningLoad, most: f64) -> f64 {
        let (report, window) = self.finish(load, Duration::ZERO);
        report.goodput(window) / most
    }

    /// Gives the judged window too, in the load's own time.
    fn finish(&self, load: RunningLoad, after: Duration) -> (Report, Range<Duration>) {
        let judged = self.outage + self.drill.onset;
        let from = judged - (Instant::now() - load.elapsed());
        thread::sleep((judged + JUDGED + after).saturating_duration_since(Instant::now()));
        let report = load.abandon();
        if self.log {
            table::print_series(&report, from + JUDGED + after);
            table::print_messages("errors", &report.total().errors);
        }
        (report, from..from + JUDGED)
    }
}
