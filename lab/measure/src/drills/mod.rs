//! Ten outages, each behind every defence. A score is the innocent traffic that is answered in
//! time, over the most that could be.

mod chart;
mod defence;
mod outages;
mod stage;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use lab::{
    Lab,
    peers::{FIRST_ROLE, SECOND_ROLE},
};

use self::{defence::Defence, outages::Drill};
use crate::{
    bench::{plot, row::median},
    table,
};

#[derive(Args)]
pub struct Options {
    /// Run only the drills whose names contain one of these
    filters: Vec<String>,
    /// Run only the two settings of dbweir
    #[arg(long)]
    alone: bool,
    /// How often each defence is run. Its score is the median
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    rounds: u64,
    /// Print how the clients fared in each second
    #[arg(long)]
    log: bool,
    /// Where the plot goes
    #[arg(long, value_name = "DIR", default_value = plot::USUAL_DIR)]
    plots: PathBuf,
}

/// One defence's score in each drill.
struct Column {
    name: String,
    scores: Vec<f64>,
}

impl Column {
    fn mean(&self) -> f64 {
        self.scores.iter().sum::<f64>() / self.scores.len() as f64
    }

    fn with_mean(&self) -> impl Iterator<Item = f64> {
        self.scores.iter().copied().chain([self.mean()])
    }
}

pub fn run(options: &Options) -> Result<()> {
    let is_wanted = |drill: &&Drill| {
        options.filters.is_empty() || options.filters.iter().any(|part| drill.name.contains(part))
    };
    let drills = Vec::from_iter(outages::ALL.iter().filter(is_wanted));
    let names = outages::ALL.each_ref().map(|drill| drill.name);
    ensure!(!drills.is_empty(), "no drill has such a name; they are: {}", names.join(", "));
    let defences = Defence::all().filter(|it| !options.alone || matches!(it, Defence::Gate(_)));
    let mut all =
        Vec::from_iter(defences.map(|it| (it, Column { name: it.to_string(), scores: vec![] })));

    let progress = ProgressBar::new((drills.len() * all.len()) as u64 * options.rounds)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left: {msg}")?);
    for (drill, number) in drills.iter().zip(1..) {
        progress.suspend(|| eprintln!("[{number}/{}] {}", drills.len(), drill.name));
        let mut lab = prepare(drill)?;
        let other = lab.guest()?;
        let mut rounds = vec![Vec::new(); all.len()];
        for round in 0..options.rounds {
            for ((defence, column), scores) in all.iter().zip(&mut rounds) {
                progress.set_message(column.name.clone());
                let score = stage::play(&mut lab, &other, drill, *defence, round, options.log);
                scores.push(score.with_context(|| format!("{}, with {defence}", drill.name))?);
                progress.inc(1);
            }
        }
        all.iter_mut().zip(rounds).for_each(|((_, it), scores)| it.scores.push(median(&scores)));
    }
    progress.finish_and_clear();
    report(&Vec::from_iter(drills.iter().map(|drill| drill.name)), &all, options)
}

/// A server with the usual limit on connections, and two ordinary roles.
fn prepare(drill: &Drill) -> Result<Lab> {
    let mut lab = Lab::start()?;
    (drill.prepare)(&lab)?;
    lab.ask(&format!(
        "CREATE ROLE {FIRST_ROLE} LOGIN; CREATE ROLE {SECOND_ROLE} LOGIN;
         GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC"
    ))?;
    lab.database.restart_with_settings(&format!("max_connections = 100\n{}", drill.settings))?;
    Ok(lab)
}

fn report(drills: &[&str], all: &[(Defence, Column)], options: &Options) -> Result<()> {
    let of = |peer| Vec::from_iter(all.iter().filter(|it| it.0.peer() == peer).map(|it| &it.1));
    let peers = defence::PEERS.map(|peer| (peer, of(Some(peer))));
    let peers = Vec::from_iter(peers.into_iter().filter(|(_, columns)| !columns.is_empty()));
    let tuned = Vec::from_iter(peers.iter().map(|(peer, columns)| best_of_each(peer, columns)));

    let mut table = table::new(&[&[""], drills, &["mean"]].concat(), 1);
    for column in all.iter().map(|it| &it.1).chain(&tuned) {
        let scores = column.with_mean().map(|score| format!("{score:.2}"));
        table.add_row([column.name.clone()].into_iter().chain(scores));
    }
    println!("\n{}\n", table.trim_fmt());
    if peers.is_empty() {
        return Ok(());
    }
    let singles = peers.iter().filter_map(|(_, columns)| {
        columns.iter().copied().max_by(|a, b| a.mean().total_cmp(&b.mean()))
    });
    let any = best_of_each("any peer", &Vec::from_iter(&tuned));
    chart::draw(&options.plots, drills, &[of(None), singles.collect(), vec![&any]].concat())
}

fn best_of_each(name: &str, columns: &[&Column]) -> Column {
    let best = |drill| columns.iter().map(|it| it.scores[drill]).fold(0.0, f64::max);
    let scores = (0..columns[0].scores.len()).map(best).collect();
    Column { name: format!("{name}, tuned for each"), scores }
}
