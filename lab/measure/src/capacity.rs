//! How much of one kind of request the database can answer.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests},
};

/// Requests per second, from just enough connections in closed loop to keep two CPUs busy.
pub fn capacity(lab: &Lab, kind: &RequestKind) -> Result<f64> {
    const CLIENTS: usize = 4;
    let arrivals = Arrivals::Looping { clients: CLIENTS, span: Duration::from_millis(800) };
    let pool = Connections::pool(&lab.clients, lab.destination(), CLIENTS)?;
    let report = Requests::patient(arrivals, [kind.clone()]).start(&pool).finish()?;
    Ok(report.throughput(Duration::ZERO))
}
