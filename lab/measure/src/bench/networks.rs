//! A busy pool in each awkward network: parking must cost little there too.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Pool, Step},
    network::{Awkward, come_back},
};

use super::{
    Bench, Case, WARM_UP,
    row::{Row, Target},
};

const CONNECTIONS: usize = 32;
const COST: Duration = Duration::from_millis(2);

pub fn cases() -> Vec<Case> {
    Awkward::ALL
        .map(|(name, network)| {
            Case::new(format!("network-{name}"), move |bench| measure(bench, network))
        })
        .into()
}

fn measure(bench: &mut Bench, network: Awkward) -> Result<Vec<Row>> {
    network.set_up(&mut bench.lab)?;
    let span = bench.span(1);
    let pairs = bench.compare(|lab| throughput(lab, network, span))?;
    Ok(vec![Row::compare("throughput, /s", &pairs, |&it| it, Target::AtLeast(0.9))])
}

fn throughput(lab: &Lab, network: Awkward, span: Duration) -> Result<f64> {
    let mut query = lab.cpu_query(COST);
    match network {
        Awkward::TimeWait => come_back(lab, CONNECTIONS)?,
        // So that each replay has to be cut up.
        Awkward::SmallMtu => query += &" ".repeat(4000),
        _ => {}
    }
    // Counted as they go: the wait for a last, lost segment is no part of the throughput.
    let turns = Arc::new(AtomicU32::new(0));
    let counter = turns.clone();
    let pool = Pool::start(lab, CONNECTIONS, move |_| {
        counter.fetch_add(1, Ordering::Relaxed);
        vec![Step::Query(query.clone())]
    })?;
    thread::sleep(WARM_UP);
    turns.store(0, Ordering::Relaxed);
    let start = Instant::now();
    thread::sleep(span);
    let per_second = f64::from(turns.load(Ordering::Relaxed)) / start.elapsed().as_secs_f64();
    pool.abandon()?;
    Ok(per_second)
}
