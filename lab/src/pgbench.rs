//! pgbench, as a yardstick that owes nothing to the lab's own clients.

use std::{
    collections::HashMap,
    fs,
    ops::Range,
    thread::{self, JoinHandle},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::{Lab, process::Run, stats::Latencies};

pub const ACCOUNTS_PER_SCALE: u32 = 100_000;

/// What each connection repeats.
#[derive(Clone)]
pub enum Script {
    Builtin(&'static str),
    /// pgbench's script language, in which the variable `turn` starts at 0.
    Custom(String),
}

pub struct Outcome {
    pub per_second: f64,
    pub latencies: Latencies,
}

/// Makes and fills pgbench's tables.
pub fn initialize(lab: &Lab, scale: u32) -> Result<()> {
    lab.tool("pgbench").args(["--initialize", "--quiet", &format!("--scale={scale}")]).run()?;
    Ok(())
}

/// What `pgbench -C -c2` reaches, in queries of `cost` per second, over about `span`.
pub fn capacity(lab: &Lab, cost: Duration, span: Duration) -> Result<f64> {
    const LOGIN: Duration = Duration::from_millis(3);
    // A count and not a time, which would cut the last of a few slow queries in half.
    let each = span.div_duration_f64(2 * (cost + LOGIN)).ceil();
    let script = Script::Custom(lab.cpu_query(cost));
    let clients = format!("--client={}", 2 * lab.server.cpus().len());
    rate(lab, &script, &["--connect", &clients, &format!("--transactions={each}")])
}

/// The transactions per second that pgbench itself reports.
pub fn rate(lab: &Lab, script: &Script, arguments: &[&str]) -> Result<f64> {
    let report = lab.tool("pgbench").args(arguments).args(script.arguments(lab)?).run()?;
    let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next());
    Ok(rate.context("pgbench printed no rate")?.parse()?)
}

/// Loops `script` on pooled connections, and measures the `span` that follows `warm_up`.
pub fn run(
    lab: &Lab,
    script: &Script,
    connections: usize,
    warm_up: Duration,
    span: Duration,
) -> Result<Outcome> {
    start(lab, script, connections, warm_up + span)?.finish()?.after(warm_up)
}

/// Loops `script` on pooled connections for whole seconds, logins included.
pub fn start(lab: &Lab, script: &Script, connections: usize, time: Duration) -> Result<Running> {
    start_with(lab, &script.arguments(lab)?, connections, time)
}

pub(crate) fn start_with(
    lab: &Lab,
    arguments: &[String],
    connections: usize,
    time: Duration,
) -> Result<Running> {
    let logs = tempfile::tempdir_in(lab.dir())?;
    let mut command = lab.tool("pgbench");
    command
        .current_dir(&logs)
        .args(["--log", &format!("--client={connections}")])
        .arg(format!("--time={}", time.as_secs()))
        .args(arguments);
    Ok(Running { thread: thread::spawn(move || command.run()), logs })
}

pub struct Running {
    thread: JoinHandle<Result<String>>,
    logs: TempDir,
}

impl Running {
    pub fn finish(self) -> Result<Log> {
        self.thread.join().expect("running a command does not panic")?;
        let log = fs::read_dir(&self.logs)?.next().context("pgbench wrote no log")??;
        Log::parse(&fs::read_to_string(log.path())?)
    }
}

impl Script {
    pub fn arguments(&self, lab: &Lab) -> Result<Vec<String>> {
        Ok(match self {
            Self::Builtin(name) => vec![format!("--builtin={name}")],
            Self::Custom(text) => vec![
                "--no-vacuum".into(),
                "--define=turn=0".into(),
                format!("--file={}", lab.write_file("pgbench.sql", text)?.display()),
            ],
        })
    }
}

pub(crate) struct Transaction {
    client: u64,
    /// Its place among the scripts given.
    pub script: usize,
    pub latency: Duration,
    /// Since the epoch.
    pub ended: Duration,
}

impl Transaction {
    fn parse(line: &str) -> Result<Self> {
        let fields = line.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>();
        let Ok(&[client, _number, latency, script, seconds, micros, ..]) = fields.as_deref() else {
            bail!("pgbench logged a transaction that did not succeed: {line}");
        };
        Ok(Self {
            client,
            script: script as usize,
            latency: Duration::from_micros(latency),
            ended: Duration::from_secs(seconds) + Duration::from_micros(micros),
        })
    }
}

/// Transactions in the order in which they ended.
pub struct Log(pub(crate) Vec<Transaction>);

impl Log {
    fn parse(text: &str) -> Result<Self> {
        Ok(Self(text.lines().map(Transaction::parse).collect::<Result<_>>()?))
    }

    /// Hundreds of backends take most of a second to exit, which slows the last transactions.
    pub fn until_a_client_leaves(mut self) -> Self {
        let last: HashMap<_, _> = self.0.iter().map(|it| (it.client, it.ended)).collect();
        let first_left = last.into_values().min().unwrap_or_default();
        self.0.retain(|it| it.ended <= first_left);
        self
    }

    /// The transactions per second that ended in a stretch of time, which the log must cover.
    pub fn rate_within(&self, time: &Range<SystemTime>) -> Result<f64> {
        let [from, to] = [time.start, time.end]
            .map(|at| self.0.partition_point(|it| UNIX_EPOCH + it.ended < at));
        ensure!(from > 0 && to < self.0.len(), "pgbench did not run throughout");
        Ok((to - from) as f64 / time.end.duration_since(time.start)?.as_secs_f64())
    }

    pub fn after(&self, warm_up: Duration) -> Result<Outcome> {
        let all = &self.0;
        let (first, last) =
            all.first().zip(all.last()).context("pgbench finished no transaction")?;
        let from = first.ended - first.latency + warm_up;
        let measured = all.iter().filter(|transaction| transaction.ended > from);
        let latencies: Latencies = measured.map(|transaction| transaction.latency).collect();
        let span = last.ended.checked_sub(from).context("pgbench ended during its warm-up")?;
        Ok(Outcome { per_second: latencies.count() as f64 / span.as_secs_f64(), latencies })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warm_up_is_left_out() {
        let log = "0 1 900000 0 100 900000\n0 2 200000 0 101 100000\n0 3 400000 0 101 500000\n";
        let outcome = Log::parse(log).unwrap().after(Duration::from_secs(1)).unwrap();
        assert_eq!(outcome.per_second, 4.0);
        assert_eq!(outcome.latencies.percentile(100), Some(Duration::from_millis(400)));
    }

    #[test]
    fn departures_can_be_left_out() {
        let log = "1 1 500000 0 100 500000\n0 1 1000000 0 101 0\n1 2 3500000 0 104 0\n";
        let rate = |log: Log| log.after(Duration::ZERO).unwrap().per_second;
        assert_eq!(rate(Log::parse(log).unwrap()), 0.75);
        assert_eq!(rate(Log::parse(log).unwrap().until_a_client_leaves()), 2.0);
    }

    #[test]
    fn a_failed_transaction_is_an_error() {
        assert!(Log::parse("0 1 failed 0 100 900000\n").is_err());
    }
}
