//! Turns a gate's running totals into its last minute.

use std::{collections::VecDeque, time::Instant};

use crate::{
    health::Health,
    snapshot::{Crowd, GateSnapshot, Totals},
};

pub const SECONDS: f64 = 60.0;

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_usage: f64,
    stretch: f64,
    refused: u64,
    sojourn: Totals,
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
        let Health { cpu_usage, stretch, .. } = gate.health;
        let refused = gate.shed + gate.statements.refused + gate.statements.throttled;
        self.0.push_back(Reading { at, cpu_usage, stretch, refused, sojourn: crowd.sojourn });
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
            series("CPUs in use", "%", |_, now| (100.0 * now.cpu_usage).round()),
            series("Stretch", "", |_, now| now.stretch),
            series("Refused", "/s", |before, now| {
                now.refused.saturating_sub(before.refused) as f64
                    / (now.at - before.at).as_secs_f64()
            }),
            series("Parked for", " ms", |before, now| mean_millis(before.sojourn, now.sojourn)),
        ]
    }
}

fn mean_millis(before: Totals, now: Totals) -> f64 {
    1e3 * now.sum.saturating_sub(before.sum).as_secs_f64()
        / now.count.saturating_sub(before.count).max(1) as f64
}
