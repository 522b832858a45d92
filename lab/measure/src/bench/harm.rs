//! The search for harm: applications drawn at random, each run without the gate and with it.

mod draw;
mod judge;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use lab::{
    Lab,
    client::Application,
    disk::{Pages, UNCACHED_PAGES},
    services::Kind,
};

use super::{
    Bench, Case, Side,
    front::Front,
    row::{Row, Target},
};
use draw::{COLD_PAGES, Drawn, Storage};
use judge::{Judgement, MAX_PAIRS, Run, Verdict};

/// Ten ticks of the gate, and short enough for a hundred seeds in ten minutes.
const SPAN: Duration = Duration::from_secs(1);

#[derive(Args)]
#[group(id = "harm")]
#[command(next_help_heading = "The search for harm")]
pub struct Options {
    /// The first application to draw. The same seed always gives the same one
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many to draw
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    seeds: u64,
    /// Use no gate on either side, to see what this machine's noise alone comes to
    #[arg(long)]
    control: bool,
}

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("harm", search).with_tls(),
        Case::new("mysql-search", search).on([Kind::Mariadb]),
    ]
}

fn search(bench: &mut Bench) -> Result<Vec<Row>> {
    let Options { seed: first, seeds: count, .. } = bench.options.harm;
    let is_mariadb = !bench.lab.services.is_empty();
    let tables: &[_] =
        if is_mariadb { &draw::MARIADB_TABLES } else { &[draw::TABLES, "VACUUM ANALYZE"] };
    tables.iter().try_for_each(|sql| bench.lab.ask(sql).map(drop))?;
    Pages::create(&bench.lab, UNCACHED_PAGES)?;
    let application = Application::default();
    let mut all = Vec::new();
    for seed in (first..=u64::MAX).take(count as usize) {
        let start = Instant::now();
        let drawn = Drawn::new(seed, bench.options.seconds.map_or(SPAN, Duration::from_secs));
        let drawn = if is_mariadb { drawn.for_mariadb(bench.options.tls.is_some()) } else { drawn };
        set_storage(&bench.lab, drawn.storage, true)?;
        let judgement = measure(bench, &application, &drawn, seed)?;
        set_storage(&bench.lab, drawn.storage, false)?;
        println!("seed {seed:<4} {judgement}, {:.0?} | {drawn}", start.elapsed());
        all.push((seed, judgement));
    }
    let seeds = |verdict| {
        let seeds = all.iter().filter(|(_, it)| it.verdict == verdict);
        let seeds = Vec::from_iter(seeds.map(|(seed, _)| seed));
        if !seeds.is_empty() {
            println!("{verdict}: seeds {seeds:?}");
        }
        [seeds.len() as f64]
    };
    let each = |value: fn(&Judgement) -> f64| all.iter().map(move |(_, it)| value(it));
    let none = Target::AtMost(0.0);
    Ok(vec![
        Row::absolute("seeds", [all.len() as f64], Target::None),
        Row::absolute("  harmed", seeds(Verdict::Harm), none),
        Row::absolute("  missed, but within the noise", seeds(Verdict::Unclear), Target::None),
        Row::absolute("requests refused or failed", [each(|it| it.refused as f64).sum()], none),
        Row::absolute("a seed's throughput ratio", each(|it| it.throughput), Target::None),
        Row::absolute("a seed's worst p99 ratio", each(|it| it.worst.ratio), Target::None),
    ])
}

/// With no restart, which the drivers' idle pools would not survive.
fn set_storage(lab: &Lab, storage: Storage, on: bool) -> Result<()> {
    match storage {
        Storage::Cached => Ok(()),
        Storage::Cold => lab.throttle_reads(if on { COLD_PAGES } else { 0 }),
        Storage::Fsync => {
            lab.ask(&format!("ALTER SYSTEM SET fsync = {on}"))?;
            lab.ask("SELECT pg_reload_conf()").map(drop)
        }
    }
}

/// Every run of a seed has the same arrivals, so what differs between its baselines is noise.
fn measure(
    bench: &mut Bench,
    application: &Application,
    drawn: &Drawn,
    seed: u64,
) -> Result<Judgement> {
    let parts = drawn.parts(&bench.lab);
    let mut run = |bench: &mut Bench, side| {
        let gated = side == Side::Gated && !bench.options.harm.control;
        let front = if gated { Front::Gate } else { Front::Nothing };
        if drawn.storage == Storage::Cold {
            set_storage(&bench.lab, Storage::Cold, false)?;
            Pages::make_cold(&bench.lab)?;
            set_storage(&bench.lab, Storage::Cold, true)?;
        }
        let run = Run::of(drawn, &bench.behind(front, |lab| application.run(lab, &parts))?);
        ensure!(gated || run.refused == 0, "seed {seed} fails with no gate: {:?}", run.messages);
        if bench.options.log || run.refused > 0 {
            eprintln!("{front}: {run}");
        }
        Ok(run)
    };
    let mut pairs = Vec::new();
    loop {
        let round = pairs.len() as u32;
        pairs.push(bench.pair(round + u32::from(seed % 2 == 1), &mut run)?);
        let judgement = Judgement::of(drawn, &pairs);
        // `--rounds` asks for just so many.
        let settled = judgement.settled && bench.options.rounds.is_none();
        if settled || round + 1 == bench.rounds(MAX_PAIRS) {
            return Ok(judgement);
        }
    }
}
