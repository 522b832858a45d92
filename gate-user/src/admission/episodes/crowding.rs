//! Who held the server's connections when they ran out, against what each usually holds.

use std::{collections::HashMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{Measure, Rise, Suspect};
use crate::{activity::Target, admission::headroom::Occupancy};

/// So that a report stays a few lines long.
const MAX_SUSPECTS: usize = 3;
/// A suspect has gained at least this part of what the first has.
const MIN_GAIN: f64 = 0.1;
/// An address is forgotten once its connections times their seconds have faded to this.
const MIN_SUM: f64 = 0.5;

/// The server's connections, at the last second in which they ran out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crowding {
    pub limit: u32,
    pub in_use: u32,
}

/// What each address holds in calm seconds.
#[derive(Default)]
pub struct Usual {
    /// These and the sums fade together.
    seconds: f64,
    sums: HashMap<IpAddr, f64>,
}

impl Usual {
    pub fn add(&mut self, occupancy: &Occupancy, seconds: f64, fade: f64) {
        self.seconds = self.seconds * fade + seconds;
        self.sums.values_mut().for_each(|sum| *sum *= fade);
        for &(address, held) in occupancy.holders.iter() {
            *self.sums.entry(address).or_default() += f64::from(held) * seconds;
        }
        self.sums.retain(|_, sum| *sum >= MIN_SUM);
    }

    /// Those that have gained the most. With no past, those that hold the most.
    pub fn suspects(&self, occupancy: &Occupancy, has_past: bool) -> Vec<Suspect> {
        let usual = |address| self.sums.get(address).map_or(0.0, |sum| sum / self.seconds);
        let mut rises = Vec::from_iter(occupancy.holders.iter().map(|(address, held)| {
            (*address, Rise { during: f64::from(*held), before: has_past.then(|| usual(address)) })
        }));
        rises.sort_by(|(_, a), (_, b)| b.gain().total_cmp(&a.gain()));
        let least = rises.first().map_or(0.0, |(_, rise)| MIN_GAIN * rise.gain()).max(1.0);
        let suspects = rises.into_iter().filter(|(_, rise)| rise.gain() >= least);
        let suspect = |(address, rise): (IpAddr, _)| Suspect {
            who: Target::Address(address.into()),
            statement: None,
            measure: Measure::ConnectionsHeld,
            rise,
        };
        suspects.take(MAX_SUSPECTS).map(suspect).collect()
    }
}
