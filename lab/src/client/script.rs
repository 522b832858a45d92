//! Requests as pgbench plays them. Each kind's steps are made up once, and become a script.

use std::{fs, time::Duration};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use tempfile::TempDir;

use super::{
    Arrivals, Part, Report, Step,
    report::{Attempt, Outcome},
    requests::PING,
};
use crate::{Lab, pgbench};

/// pgbench's weights are whole numbers, which add up to about this.
const TOTAL_WEIGHT: f64 = 10_000.0;

pub(super) struct Scripted {
    running: pgbench::Running,
    /// Each script's kind, and how long it pauses.
    kinds: Vec<(&'static str, Duration)>,
    _scripts: TempDir,
}

impl Scripted {
    pub fn start(lab: &Lab, part: &Part) -> Result<Self> {
        let requests = &part.requests;
        let span = requests.arrivals.span();
        ensure!(span.subsec_nanos() == 0, "pgbench runs for whole seconds");
        let mut arguments = vec![
            "--no-vacuum".into(),
            format!("--random-seed={}", requests.seed),
            format!("--protocol={}", if requests.prepared { "prepared" } else { "simple" }),
        ];
        match requests.arrivals {
            Arrivals::Poisson { per_second, .. } => arguments.push(format!("--rate={per_second}")),
            Arrivals::Looping { clients, .. } if clients == part.connections => {}
            other => bail!("pgbench cannot play {other:?}"),
        }
        let (scripts, mut kinds) = (tempfile::tempdir_in(lab.dir())?, Vec::new());
        let total: f64 = requests.kinds.iter().map(|kind| kind.weight).sum();
        for (number, kind) in requests.kinds.iter().enumerate() {
            let steps = (kind.script)(&mut Rng::with_seed(requests.seed));
            let file = scripts.path().join(number.to_string());
            fs::write(&file, script(&steps, requests.ping, kind.transaction)?)?;
            let weight = (TOTAL_WEIGHT * kind.weight / total).ceil();
            arguments.push(format!("--file={}@{weight}", file.display()));
            kinds.push((kind.name, steps.iter().filter_map(Step::pause).sum()));
        }
        arguments
            .push(format!("sslmode={}", if part.encrypts(lab) { "require" } else { "disable" }));
        let running = pgbench::start_with(lab, &arguments, part.connections, span)?;
        Ok(Self { running, kinds, _scripts: scripts })
    }

    /// pgbench gives up at an error, which is reported as one failed request.
    pub fn finish(self) -> Report {
        let attempt = |script: usize, arrived, took: Duration, outcome| {
            let (kind, paused) = self.kinds[script];
            Attempt { kind, arrived, latency: took.saturating_sub(paused), paused, outcome }
        };
        let attempts = match self.running.finish() {
            Ok(pgbench::Log(log)) => {
                let start = log.iter().map(|it| it.ended - it.latency).min().unwrap_or_default();
                Vec::from_iter(log.iter().map(|it| {
                    attempt(it.script, it.ended - it.latency - start, it.latency, Outcome::Answered)
                }))
            }
            Err(error) => {
                vec![attempt(0, Duration::ZERO, Duration::ZERO, Outcome::Failed(error.to_string()))]
            }
        };
        Report { attempts }
    }
}

fn script(steps: &[Step], ping: bool, transaction: bool) -> Result<String> {
    let mut body = String::new();
    for step in steps {
        body += &match step {
            Step::Query(sql) => format!("{sql};\n"),
            Step::Pause(span) => format!("\\sleep {} us\n", span.as_micros()),
            _ => bail!("pgbench's steps are plain queries and pauses"),
        };
    }
    let body = if transaction { format!("BEGIN;\n{body}COMMIT;\n") } else { body };
    Ok(if ping { format!("{PING};\n{body}") } else { body })
}
