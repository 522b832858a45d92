//! Turns a gate's running totals into its last minute.

use std::{collections::VecDeque, time::Instant};

use crate::snapshot::{Crowd, GateSnapshot, Totals};

pub const SECONDS: f64 = 60.0;

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    limit: u32,
    shed: u64,
    sojourn: Totals,
    sched_latency: Totals,
}

/// The oldest first.
#[derive(Default)]
pub struct History(VecDeque<Reading>);

pub struct Series {
    pub name: &'static str,
    pub unit: &'static str,
    /// Seconds before the latest reading, as a negative number, and the value.
    pub points: Vec<(f64, f64)>,
}

impl History {
    pub fn record(&mut self, gate: &GateSnapshot, crowd: &Crowd, at: Instant) {
        self.0.retain(|reading| (at - reading.at).as_secs_f64() <= SECONDS);
        let Crowd { sojourn, sched_latency, .. } = *crowd;
        self.0.push_back(Reading {
            at,
            limit: gate.limit,
            shed: gate.shed,
            sojourn,
            sched_latency,
        });
    }

    pub fn series(&self) -> [Series; 4] {
        let series = |name, unit, value: fn(&Reading, &Reading) -> f64| {
            let steps = self.0.iter().zip(self.0.iter().skip(1));
            let ago = |reading: &Reading| {
                self.0.back().map_or(0.0, |last| (last.at - reading.at).as_secs_f64())
            };
            Series {
                name,
                unit,
                points: steps.map(|(before, now)| (-ago(now), value(before, now))).collect(),
            }
        };
        [
            series("Limit", "", |_, now| now.limit.into()),
            series("Shed", "/s", |before, now| {
                now.shed.saturating_sub(before.shed) as f64 / (now.at - before.at).as_secs_f64()
            }),
            series("Mean sojourn", " ms", |before, now| mean_millis(before.sojourn, now.sojourn)),
            series("Mean scheduler latency", " ms", |before, now| {
                mean_millis(before.sched_latency, now.sched_latency)
            }),
        ]
    }
}

fn mean_millis(before: Totals, now: Totals) -> f64 {
    1e3 * now.sum.saturating_sub(before.sum).as_secs_f64()
        / now.count.saturating_sub(before.count).max(1) as f64
}
