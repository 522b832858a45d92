//! Finds what changed: each shape and client is compared with its own past, not with the others.
//!
//! The measure is CPU time. Under overload the victims' statements pile up just as the culprit's
//! do, but only the culprit gets more of the CPUs than it had.

use serde::{Deserialize, Serialize};

use super::{Kind, Tally};
use crate::activity::Target;

/// A smaller gain, as a share of the CPUs, is within the noise of a few seconds' samples.
const MIN_GAIN: f64 = 0.1;

/// Whoever gained this part of the greatest gain explains the overload as well as any.
const EXPLAINS: f64 = 0.6;

/// Shares of the CPUs that differ by less than this count as the same.
const SAME_SHARE: f64 = 0.02;

/// A storm brings this many times the usual new connections...
const STORM_FACTOR: f64 = 3.0;
/// ...and this many more a second for each CPU, which a pool that only grows does not keep up.
const STORM_GAIN: f64 = 10.0;

/// Of each kind, so that a report stays a few lines long.
const MAX_OF_KIND: usize = 2;

/// Of a statement, in characters. It bounds the history too.
const MAX_TEXT: usize = 240;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rise {
    pub during: f64,
    /// None if the daemon has seen no calm time to compare with.
    pub before: Option<f64>,
}

impl Rise {
    pub(super) fn gain(self) -> f64 {
        self.during - self.before.unwrap_or(0.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    CpuShare,
    DiskShare,
    ConnectionsPerSecond,
    ConnectionsHeld,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Suspect {
    #[serde(flatten)]
    pub who: Target,
    /// For a shape.
    pub statement: Option<String>,
    pub measure: Measure,
    #[serde(flatten)]
    pub rise: Rise,
}

pub struct Evidence<'t> {
    pub during: &'t Tally,
    pub past: Option<&'t Tally>,
    pub cpus: f64,
    /// Of the resource that ran out.
    pub share: Measure,
}

impl Evidence<'_> {
    /// All new connections, a second.
    pub fn connections(&self) -> Rise {
        let before = self.past.map(|past| past.total_rate().connections);
        Rise { during: self.during.total_rate().connections, before }
    }

    /// The likeliest cause first.
    pub fn suspects(&self) -> Vec<Suspect> {
        let connections = self.connections();
        let is_storm = connections.gain() >= STORM_GAIN * self.cpus
            && connections.during >= STORM_FACTOR * connections.before.unwrap_or(0.0);
        let mut suspects = Vec::new();
        if is_storm {
            suspects = self.gainers(Kind::Address, Measure::ConnectionsPerSecond, 0.0);
            let most = suspects.first().map_or(0.0, |suspect| suspect.rise.gain());
            suspects.retain(|suspect| suspect.rise.gain() >= MIN_GAIN * most);
        }
        let kinds = Kind::ALL.into_iter().filter(|&kind| !is_storm || kind != Kind::Address);
        let mut by_cpu =
            Vec::from_iter(kinds.flat_map(|kind| self.gainers(kind, self.share, MIN_GAIN)));
        let most = by_cpu.iter().map(|suspect| suspect.rise.gain()).fold(0.0, f64::max);
        by_cpu.sort_by_key(|suspect| rank(suspect, most));
        suspects.extend(by_cpu);
        suspects
    }

    fn gainers(&self, kind: Kind, measure: Measure, min_gain: f64) -> Vec<Suspect> {
        let value = |tally: &Tally, key| match measure {
            Measure::CpuShare => tally.rate(key).cpu / self.cpus,
            // With nobody else waiting, one statement has all of the disk.
            Measure::DiskShare => tally.rate(key).reading / tally.total_rate().reading.max(1.0),
            _ => tally.rate(key).connections,
        };
        let rises = self.during.ranked(kind).into_iter().map(|(key, _)| {
            (
                key,
                Rise {
                    during: value(self.during, key),
                    before: self.past.map(|it| value(it, key)),
                },
            )
        });
        let mut rises = Vec::from_iter(rises.filter(|(_, rise)| rise.gain() > min_gain));
        rises.sort_by(|(_, a), (_, b)| b.gain().total_cmp(&a.gain()));
        let suspect = |(key, rise): (&Target, Rise)| Suspect {
            who: key.clone(),
            statement: self.during.text(key).map(|text| shorten(text, MAX_TEXT)),
            measure,
            rise,
        };
        rises.into_iter().take(MAX_OF_KIND).map(suspect).collect()
    }
}

/// A costly shape makes its user grow as much as itself, and a flooding application its shapes.
/// Of those that explain the overload, the cause is the one with the least ordinary work in it.
fn rank(suspect: &Suspect, greatest_gain: f64) -> impl Ord + use<> {
    let (rise, steps) = (suspect.rise, |share: f64| (share / SAME_SHARE) as i64);
    let explains = rise.gain() >= EXPLAINS * greatest_gain;
    let order =
        if explains { steps(rise.before.unwrap_or(rise.during)) } else { -steps(rise.gain()) };
    // A shape that is cheap is seldom sampled, so that one has no past proves less.
    let is_new_client = rise.before == Some(0.0) && Kind::of(&suspect.who) != Kind::Shape;
    (!explains, order, !is_new_client, Kind::of(&suspect.who))
}

/// Leaves out the middle. An ORM's statements begin alike, and differ near their ends.
pub fn shorten(text: &str, most: usize) -> String {
    let length = text.chars().count();
    if length <= most {
        return text.into();
    }
    let head = most / 2;
    let tail = text.chars().skip(length - most.saturating_sub(head + 1));
    text.chars().take(head).chain(['…']).chain(tail).collect()
}
