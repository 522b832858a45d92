//! `dbweir why`

use anyhow::Result;
use serde_json::json;

use crate::{
    config::printable,
    daemon::control::Request,
    explain::{self, Entry},
    snapshot::Snapshot,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: super::Daemon,
}

pub fn run(args: &Args) -> Result<()> {
    let episodes: Vec<Entry> = args.daemon.ask(&Request::Why)?;
    let snapshot: Snapshot = args.daemon.ask(&Request::Status)?;
    let pileups = snapshot.gates.iter().filter_map(|gate| Some((gate, gate.pileup.as_ref()?)));
    if args.json {
        let pileups = Vec::from_iter(pileups.map(|(gate, it)| {
            json!({ "gate": gate.name, "port": gate.port, "waiting": it.waiting, "blocker": it.blocker })
        }));
        let all = json!({ "episodes": episodes, "pileups": pileups });
        return super::print(&serde_json::to_string_pretty(&all)?);
    }
    let is_told = |port| {
        episodes
            .iter()
            .any(|it| it.port == port && it.episode.ongoing && it.episode.pileup.is_some())
    };
    let mut paragraphs =
        Vec::from_iter(pileups.filter(|(gate, _)| !is_told(gate.port)).map(|(gate, it)| {
            paragraph(
                printable(&format!("{}: sessions pile up now", gate.name)),
                explain::pileup(it),
            )
        }));
    if episodes.is_empty() {
        paragraphs.push("No overload has been seen. `dbweir top` shows who is busy now.".into());
    } else if !episodes.iter().any(|entry| entry.episode.ongoing) {
        paragraphs
            .push("There is no overload now. These were the latest, the newest first.".into());
    }
    paragraphs.extend(episodes.iter().map(|entry| paragraph(entry.headline(), entry.rows())));
    super::print(&paragraphs.join("\n\n"))
}

fn paragraph(headline: String, rows: Vec<(&str, String)>) -> String {
    headline + &String::from_iter(rows.iter().map(|(label, text)| format!("\n  {label:<11}{text}")))
}
