//! `dbweir why`

use anyhow::Result;

use crate::{daemon::control::Request, explain::Entry};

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
    if args.json {
        return super::print(&serde_json::to_string_pretty(
            &serde_json::json!({ "episodes": episodes }),
        )?);
    }
    let mut paragraphs = Vec::from_iter(episodes.iter().map(|entry| {
        let rows = entry.rows().into_iter().map(|(label, text)| format!("\n  {label:<11}{text}"));
        entry.headline() + &String::from_iter(rows)
    }));
    if episodes.is_empty() {
        paragraphs.push("No overload has been seen. `dbweir top` shows who is busy now.".into());
    } else if !episodes.iter().any(|entry| entry.episode.ongoing) {
        paragraphs
            .insert(0, "There is no overload now. These were the latest, the newest first.".into());
    }
    super::print(&paragraphs.join("\n\n"))
}
