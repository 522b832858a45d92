//! Short runs of a load, each of which comes to a score.

use std::{ops::Range, time::Duration};

use anyhow::Result;
use lab::{
    client::Report,
    pgbench::{self, Script},
};

use super::{Bench, front::Front, row::percentile};
use crate::{storm::Storm, table};

/// The last clients of a storm are not pushed out of the line by later ones, and wait unlike the rest.
const OVERRUN: Duration = Duration::from_millis(150);

pub enum Workload {
    /// Only `window` is judged, and the storm ends just after it.
    Storm { storm: Storm, capacity: f64, window: Range<Duration> },
    /// Pooled connections in closed loop. The `window` must end on a whole second. One that
    /// starts at once is judged to the very last answer, and any other only while it is steady.
    Pool { script: Script, connections: usize, window: Range<Duration> },
    /// pgbench with these arguments, and with no log of latencies to slow it.
    Rate { script: Script, arguments: &'static [&'static str] },
}

pub struct Score {
    /// Answers in time.
    pub per_second: f64,
    /// Not a number where it is not measured.
    pub p99_millis: f64,
    /// The percentage of clients that got neither an answer in time nor a refusal.
    pub let_down: f64,
}

/// From and to so many milliseconds after the start.
pub const fn window(from: u64, to: u64) -> Range<Duration> {
    Duration::from_millis(from)..Duration::from_millis(to)
}

impl Workload {
    pub fn score(&self, bench: &mut Bench, front: Front, round: u32) -> Result<Score> {
        Ok(match self {
            Self::Storm { storm, capacity, window } => {
                let report = bench.storm(front, *storm, *capacity, window.end + OVERRUN, round)?;
                let mut clients = report.summary(window.clone());
                if let Front::Peer(peer, _) = front {
                    clients.errors.retain(|error, _| !peer.refuses_with(error));
                }
                table::print_messages(&front.to_string(), &clients.errors);
                Score {
                    per_second: report.goodput(window.clone()),
                    p99_millis: percentile(&clients.answer_latency, 99),
                    let_down: clients.percent(clients.let_down()),
                }
            }
            Self::Pool { script, connections, window } => {
                let log = bench.behind(front, |lab| {
                    pgbench::start(lab, script, *connections, window.end)?.finish()
                })?;
                let log = if window.start.is_zero() { log } else { log.until_a_client_leaves() };
                let pgbench::Outcome { per_second, latencies } = log.after(window.start)?;
                Score { per_second, p99_millis: percentile(&latencies, 99), let_down: 0.0 }
            }
            Self::Rate { script, arguments } => Score {
                per_second: bench.behind(front, |lab| pgbench::rate(lab, script, arguments))?,
                p99_millis: f64::NAN,
                let_down: 0.0,
            },
        })
    }
}

impl Bench<'_> {
    /// Within a `round`, clients arrive at the same times whatever the front.
    pub fn storm(
        &mut self,
        front: Front,
        storm: Storm,
        capacity: f64,
        span: Duration,
        round: u32,
    ) -> Result<Report> {
        let load = storm.seeded(&self.lab, capacity, span, round.into());
        let report =
            self.behind(front, |lab| load.start(&lab.clients, lab.destination()).finish())?;
        if self.options.log {
            println!("{front}");
            table::print_series(&report, span);
        }
        // The queries of clients that gave up would reach into the next run.
        if report.total().timed_out > 0 {
            self.lab.restart()?;
        }
        Ok(report)
    }
}
