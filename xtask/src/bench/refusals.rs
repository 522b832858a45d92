//! Overload on pooled connections, with a gate that may refuse statements.

mod calm;
mod culprit;
mod surplus;

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests},
};

use super::{Bench, Case};
use crate::bad_query::SETTING;

pub fn cases() -> Vec<Case> {
    [surplus::cases(), culprit::cases(), calm::cases()].into_iter().flatten().collect()
}

impl Bench<'_> {
    fn refusing<T>(&mut self, run: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
        self.with_classes(SETTING, |lab| run(lab))
    }
}

/// Requests per second, from just enough connections in closed loop to keep the CPU busy.
fn capacity(lab: &Lab, kind: &RequestKind) -> Result<f64> {
    const CLIENTS: usize = 4;
    let arrivals = Arrivals::Looping { clients: CLIENTS, span: Duration::from_millis(800) };
    let pool = Connections::pool(&lab.clients, lab.destination(), CLIENTS)?;
    let report = Requests::patient(arrivals, [kind.clone()]).start(&pool).finish()?;
    Ok(report.throughput(Duration::ZERO))
}
