//! Timed cases, each measured with the gate and without it in the same run.

mod apps;
mod beside;
mod classes;
mod disk;
mod footprint;
mod front;
mod harm;
mod headroom;
mod hooks;
mod idle;
mod incidents;
mod limits;
mod networks;
mod overload;
mod peers;
pub mod plot;
mod pools;
mod profiles;
mod refusals;
pub mod row;
mod scale;
mod servers;
mod storms;
mod workload;

use std::{
    ops::Range,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use lab::{Lab, gate::GateOptions, services::Kind, wire::tls::Version};

pub use self::hooks::stopwatch::Stopwatch;
use front::Front;
use row::Row;

/// The scale of pgbench's tables.
const SCALE: u32 = 4;

/// Left out of a measurement: caches fill, and the gate notices the congestion.
const WARM_UP: Duration = Duration::from_secs(1);

/// A bound on a load that is stopped when it has served its purpose.
const MAX_SPAN: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct Options {
    /// Run only the cases whose names contain one of these
    filters: Vec<String>,
    /// Name the cases, and run none
    #[arg(long)]
    pub list: bool,
    /// How often each side is run [default: 1 for long storms, more for shorter runs]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// The length of each run [default: 2 to 15, by the case]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    seconds: Option<u64>,
    /// Reach PostgreSQL (by SCRAM) and MariaDB under this version of TLS, 1.2 or 1.3
    #[arg(long, value_name = "VERSION")]
    tls: Option<Version>,
    /// Give the gate a fixed limit
    #[arg(long)]
    limit: Option<u32>,
    /// Print the daemon's log and status after each run, and a storm second by second
    #[arg(long)]
    log: bool,
    /// Where the plots go
    #[arg(long, value_name = "DIR", default_value = plot::USUAL_DIR)]
    plots: PathBuf,
    #[command(flatten)]
    peers: peers::Options,
    #[command(flatten)]
    harm: harm::Options,
}

struct Case {
    name: String,
    /// The servers to gate, in place of PostgreSQL.
    services: Vec<Kind>,
    needs_peers: bool,
    /// The server offers TLS, whatever the command line says.
    needs_tls: bool,
    measure: Box<Measure>,
}

type Measure = dyn Fn(&mut Bench) -> Result<Vec<Row>>;

impl Case {
    fn new(
        name: impl Into<String>,
        measure: impl Fn(&mut Bench) -> Result<Vec<Row>> + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            services: Vec::new(),
            needs_peers: false,
            needs_tls: false,
            measure: Box::new(measure),
        }
    }

    fn on(self, services: impl Into<Vec<Kind>>) -> Self {
        Self { services: services.into(), ..self }
    }

    fn with_tls(self) -> Self {
        Self { needs_tls: true, ..self }
    }

    fn with_peers(self) -> Self {
        Self { needs_peers: true, ..self }
    }
}

/// A case's lab, and the settings from the command line.
struct Bench<'a> {
    lab: Lab,
    options: &'a Options,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Baseline,
    Gated,
}

/// One round's results.
pub struct Pair<T> {
    without: T,
    with: T,
}

impl Bench<'_> {
    fn rounds(&self, default: u32) -> u32 {
        self.options.rounds.unwrap_or(default)
    }

    fn span(&self, default_seconds: u64) -> Duration {
        Duration::from_secs(self.options.seconds.unwrap_or(default_seconds))
    }

    /// The judged part of a short run.
    fn window(&self, start: Duration, default_millis: u64) -> Range<Duration> {
        let span = self.options.seconds.map(Duration::from_secs);
        start..start + span.unwrap_or(Duration::from_millis(default_millis))
    }

    fn gate_options(&self) -> GateOptions {
        GateOptions { limit: self.options.limit, quiet: !self.options.log, ..Default::default() }
    }

    fn without_gate<T>(&mut self, run: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
        // No backlog or abandoned query of one run may reach into the next.
        self.lab.restart()?;
        run(&self.lab)
    }

    fn with_gate<T>(&mut self, run: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
        self.lab.restart()?;
        self.behind(Front::Gate, run)
    }

    fn compare<T>(&mut self, run: impl Fn(&Lab) -> Result<T>) -> Result<Vec<Pair<T>>> {
        self.pairs(|bench, side| bench.on(side, &run))
    }

    /// Like [`Bench::compare`], for runs so long that one round is the default.
    fn compare_once<T>(&mut self, run: impl Fn(&Lab) -> Result<T>) -> Result<Vec<Pair<T>>> {
        (0..self.rounds(1))
            .map(|round| self.pair(round, |bench, side| bench.on(side, &run)))
            .collect()
    }

    fn on<T>(&mut self, side: Side, run: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
        match side {
            Side::Baseline => self.without_gate(run),
            Side::Gated => self.with_gate(run),
        }
    }

    fn pairs<T>(
        &mut self,
        mut run: impl FnMut(&mut Self, Side) -> Result<T>,
    ) -> Result<Vec<Pair<T>>> {
        (0..self.rounds(3)).map(|round| self.pair(round, &mut run)).collect()
    }

    /// Each side goes first in turn, so that a drifting machine favours neither.
    fn pair<T>(
        &mut self,
        round: u32,
        mut run: impl FnMut(&mut Self, Side) -> Result<T>,
    ) -> Result<Pair<T>> {
        Ok(if round.is_multiple_of(2) {
            Pair { without: run(self, Side::Baseline)?, with: run(self, Side::Gated)? }
        } else {
            Pair { with: run(self, Side::Gated)?, without: run(self, Side::Baseline)? }
        })
    }
}

fn cases(options: &Options) -> Result<Vec<Case>> {
    let wanted = |case: &Case| {
        let named = options.filters.iter().any(|part| case.name.contains(part));
        (named || options.filters.is_empty()) && !(case.needs_peers && options.tls.is_some())
    };
    let all = [
        storms::cases(options),
        pools::cases(),
        beside::cases(),
        apps::cases(),
        harm::cases(),
        refusals::cases(),
        headroom::cases(),
        disk::cases(),
        incidents::cases(),
        classes::cases(),
        servers::cases(),
        hooks::cases(),
        peers::cases(),
        idle::cases(),
        overload::cases(),
        limits::cases(),
        profiles::cases(),
        networks::cases(),
        footprint::cases(),
        scale::cases(),
    ]
    .into_iter()
    .flatten();
    let cases: Vec<_> = all.filter(wanted).collect();
    ensure!(!cases.is_empty(), "no case has such a name: see `cargo xtask bench --list`");
    Ok(cases)
}

pub fn list(options: &Options) -> Result<()> {
    for case in cases(options)? {
        println!("{}", case.name);
    }
    Ok(())
}

pub fn run(options: &Options) -> Result<()> {
    let cases = cases(options)?;
    let (mut results, mut broken) = (Vec::new(), Vec::new());
    for (case, number) in cases.iter().zip(1..) {
        eprintln!("[{number}/{}] {}", cases.len(), case.name);
        let start = Instant::now();
        let tls = options.tls.or(case.needs_tls.then_some(Version::Tls13));
        let lab = Lab::serving(&case.services, tls)?;
        match (case.measure)(&mut Bench { lab, options }) {
            Ok(rows) => results.push((&*case.name, rows)),
            Err(error) => {
                eprintln!("{error:#}");
                broken.push(&*case.name);
            }
        }
        eprintln!("  took {:.1?}", start.elapsed());
    }
    row::print(&results);
    let against_peers =
        results.iter().filter(|(name, _)| peers::cases().iter().any(|it| it.name == *name));
    let rows = against_peers.flat_map(|(name, rows)| rows.iter().map(|row| (*name, row)));
    plot::ratios(&options.plots, rows)?;
    ensure!(broken.is_empty(), "these cases did not run to their end: {}", broken.join(", "));
    Ok(())
}
