//! redis-benchmark, beside clients that block for ever.

use anyhow::{Context, Result};
use lab::{Lab, client::Pool, process::Run, wait};

use super::{SECONDS, Speed, speed_rows};
use crate::bench::{Bench, row::Row};

const BLOCKED: usize = 100;

pub fn measure(bench: &mut Bench, pipeline: u32) -> Result<Vec<Row>> {
    // It takes a count and not a time, so a trial finds the count.
    let trial = run(&bench.lab, pipeline, 20_000 * u64::from(pipeline))?;
    let requests = (trial.per_second * bench.span(SECONDS).as_secs_f64()) as u64;
    let pairs = bench.compare(|lab| {
        let blocked = Pool::looping(lab, BLOCKED, "BLPOP nothing 0".into())?;
        wait::until("the clients block", || {
            Ok(lab.ask("INFO clients")?.concat().contains(&format!("blocked_clients:{BLOCKED}")))
        })?;
        let speed = run(lab, pipeline, requests)?;
        blocked.abandon()?;
        Ok(speed)
    })?;
    Ok(speed_rows(&pairs))
}

fn run(lab: &Lab, pipeline: u32, requests: u64) -> Result<Speed> {
    let report = lab
        .redis_tool("redis-benchmark")
        .args(["--csv", "-t", "set", "-P", &pipeline.to_string(), "-n", &requests.to_string()])
        .run()?
        .replace('"', "");
    let (names, values) = report.trim().split_once('\n').unwrap_or_default();
    let column = |wanted| -> Result<f64> {
        let found = names.split(',').zip(values.split(',')).find(|(name, _)| *name == wanted);
        Ok(found.with_context(|| format!("no {wanted} in {report}"))?.1.parse()?)
    };
    Ok(Speed { per_second: column("rps")?, p99_millis: column("p99_latency_ms")? })
}
