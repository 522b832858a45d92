//! Elastic work takes an idle CPU, and gives it back.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lab::{client::Pool, hosts::Cgroup, stats::Latencies, wait};

use crate::bench::{
    Bench, Side, WARM_UP,
    row::{Row, Target, percentile},
};

const ELASTIC: &str = "elastic = true";
const FOREGROUND_COST: Duration = Duration::from_millis(5);

/// The seconds until the share of a CPU that `cgroup` uses is `reached`; not a number if that takes
/// longer than `patience`.
fn seconds_until(cgroup: &Cgroup, patience: u64, reached: fn(f64) -> bool) -> Result<f64> {
    // Several of a quota's periods.
    const WINDOW: Duration = Duration::from_millis(500);
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(patience) {
        let (from, before) = (Instant::now(), cgroup.cpu_time()?);
        thread::sleep(WINDOW);
        if reached((cgroup.cpu_time()? - before).div_duration_f64(from.elapsed())) {
            return Ok(start.elapsed().as_secs_f64());
        }
    }
    Ok(f64::NAN)
}

/// A program that spins on the database's CPU.
pub fn hog(bench: &mut Bench) -> Result<Vec<Row>> {
    let cgroup = bench.lab.cgroup().child("hog").make_with_cpu_controller()?;
    let (mut rises, mut falls) = (Vec::new(), Vec::new());
    for _ in 0..bench.rounds(1) {
        bench.with_classes(&cgroup.class("hog", ELASTIC), |lab| {
            // Until it has a quota, a hog has the whole CPU.
            wait::until("the quota is set", || Ok(cgroup.quota()?.is_some()))?;
            let _hog = lab.hog(&cgroup)?;
            rises.push(seconds_until(&cgroup, 25, |share| share >= 0.5)?);
            // The way down is longest from the top.
            seconds_until(&cgroup, 8, |share| share >= 0.72)?;
            // So few that the scheduler alone would leave the hog a third.
            let foreground = Pool::looping(lab, 2, lab.cpu_query(FOREGROUND_COST))?;
            falls.push(seconds_until(&cgroup, 15, |share| share < 0.15)?);
            foreground.abandon()
        })?;
    }
    Ok(vec![
        Row::absolute("has half of an idle CPU after, s", rises, Target::AtMost(15.0)),
        Row::absolute("is under 15% of a busy one after, s", falls, Target::AtMost(10.0)),
    ])
}

/// Long statements beside a busy foreground. The baseline is that foreground alone.
pub fn backfill(bench: &mut Bench) -> Result<Vec<Row>> {
    let span = bench.span(5);
    let statement = bench.lab.cpu_query(Duration::from_millis(50));
    let mut guest = bench.lab.guest()?;
    let mut statements = Vec::new();
    let pairs = bench.compare_with_classes(&guest.class("backfill", ELASTIC), |lab, side| {
        let foreground = Pool::looping(lab, 4, lab.cpu_query(FOREGROUND_COST))?;
        let backfill = (side == Side::Gated)
            .then(|| lab.as_guest(&mut guest, |lab| Pool::looping(lab, 2, statement.clone())))
            .transpose()?;
        thread::sleep(WARM_UP);
        let from = Instant::now();
        thread::sleep(span);
        let latencies = foreground.stop_since(from)?;
        if let Some(backfill) = backfill {
            statements
                .push(backfill.stop_since(from)?.count() as f64 / from.elapsed().as_secs_f64());
        }
        Ok(latencies)
    })?;
    let rate = |it: &Latencies| it.count() as f64 / span.as_secs_f64();
    Ok(vec![
        Row::compare("foreground, /s", &pairs, rate, Target::AtLeast(0.85)),
        Row::compare("foreground p99, ms", &pairs, |it| percentile(it, 99), Target::AtMost(2.5)),
        Row::absolute("backfill, /s", statements, Target::None),
    ])
}
