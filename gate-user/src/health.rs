//! The parts of a snapshot that tell how the database fares, and who uses it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    activity::Target,
    admission::episodes::{DiskUse, Forecast, Kind, Unhelped, Usage},
};

/// How the database fares, as of the last whole second.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    pub saturated: bool,
    /// Why the gate is not helping, if the database is saturated and it is not.
    pub unhelped: Option<Unhelped>,
    pub episodes: u64,
    pub cpu_usage: f64,
    pub stretch: f64,
    pub disk: DiskUse,
    /// The greatest share of the CPUs that one shape or client had.
    pub heaviest: BTreeMap<Kind, f64>,
    /// What enforcing would have done.
    pub observed: Option<Forecast>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThrottleRow {
    #[serde(flatten)]
    pub target: Target,
    pub limit: u32,
    /// In RFC 3339.
    pub expires_at: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UsageRow {
    pub who: Target,
    pub statement: Option<String>,
    /// For each second.
    pub usage: Usage,
}
