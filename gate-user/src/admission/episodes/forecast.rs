//! What enforcing would have done to each client, in the overloads that the gate only observed.
//!
//! It goes by each client's share over whole seconds. Which single arrivals found a slot free is a
//! matter of chance, and would differ from run to run.

use serde::{Deserialize, Serialize};

use super::{Kind, Tally, Usage};
use crate::activity::Target;

/// Of each kind, so that `status` stays short.
const MAX_OF_KIND: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Forecast {
    pub overload_seconds: f64,
    pub clients: Vec<Prospect>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prospect {
    #[serde(flatten)]
    pub who: Target,
    /// Of what all statements used.
    pub cpu_share: f64,
    /// New ones.
    pub connections: u64,
    /// It used more than an even share, so its statements would be the first to be refused.
    pub statements_at_risk: bool,
    /// The same for its new connections.
    pub connections_at_risk: bool,
}

impl Forecast {
    /// `storms` are those seconds of `overloads` in which connections would have been shed.
    pub(super) fn new(overloads: &Tally, storms: &Tally) -> Self {
        let mut clients = Vec::new();
        for kind in [Kind::Application, Kind::User, Kind::Address] {
            let (all, in_storms) = (overloads.ranked(kind), storms.ranked(kind));
            let total_cpu = overloads.total_rate().cpu.max(f64::MIN_POSITIVE);
            clients.extend(all.iter().take(MAX_OF_KIND).map(|&(key, rate)| Prospect {
                who: key.clone(),
                cpu_share: rate.cpu / total_cpu,
                connections: (rate.connections * overloads.seconds()).round() as u64,
                statements_at_risk: is_heavy(rate, &all, |usage| usage.cpu),
                connections_at_risk: is_heavy(storms.rate(key), &in_storms, |it| it.connections),
            }));
        }
        Self { overload_seconds: overloads.seconds(), clients }
    }
}

/// Whether `own` is about the mean of those who used any, or more. Equals are all heavy.
fn is_heavy(own: Usage, all: &[(&Target, Usage)], measure: fn(&Usage) -> f64) -> bool {
    const ABOUT: f64 = 0.8;
    let used = Vec::from_iter(all.iter().map(|(_, usage)| measure(usage)).filter(|&it| it > 0.0));
    measure(&own) > 0.0 && measure(&own) * used.len() as f64 >= ABOUT * used.iter().sum::<f64>()
}
