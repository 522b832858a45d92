//! `dbweir top`

mod history;
mod screen;

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};

use self::{history::History, screen::Screen};
use crate::{
    config::printable,
    daemon::control::Request,
    kernel::cgroup::Mounts,
    snapshot::{Crowd, Snapshot, ValveRow},
};

const REFRESH: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The gate to show first; Tab goes to the next
    #[arg(long, value_name = "NAME")]
    gate: Option<String>,
    #[command(flatten)]
    daemon: super::Daemon,
}

pub fn run(args: &Args) -> Result<()> {
    let snapshot: Snapshot = args.daemon.ask(&Request::Status)?;
    let wanted = |name: &String| args.gate.as_ref().is_none_or(|wanted| wanted == name);
    let shown = snapshot.gates.iter().position(|gate| wanted(&gate.name));
    let shown = shown.context("there is no such gate; `dbweir status` names them")?;
    ensure!(
        io::stdout().is_terminal(),
        "top needs a terminal; for scripts there is `dbweir status --json`"
    );
    let result = watch(&mut ratatui::try_init()?, args, shown);
    ratatui::restore();
    result
}

fn watch(terminal: &mut DefaultTerminal, args: &Args, mut shown: usize) -> Result<()> {
    let (mut histories, mut names) = (HashMap::<u16, History>::new(), Names::default());
    loop {
        let (snapshot, crowds): (Snapshot, Vec<Crowd>) = args.daemon.ask(&Request::Top)?;
        for (gate, crowd) in snapshot.gates.iter().zip(&crowds) {
            histories.entry(gate.port).or_default().record(gate, crowd, Instant::now());
        }
        shown = shown.checked_rem(crowds.len()).context("the daemon has no gate any more")?;
        let (gate, crowd) = (&snapshot.gates[shown], &crowds[shown]);
        let clients = crowd.valves.iter().map(|valve| names.of(valve)).collect();
        terminal.draw(|frame| {
            Screen { gate, crowd, clients, history: &histories[&gate.port] }.draw(frame)
        })?;

        if event::poll(REFRESH)?
            && let Event::Key(key) = event::read()?
        {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Tab => shown += 1,
                _ => {}
            }
        }
    }
}

/// The paths of cgroups, each of which takes a walk through the whole tree to find.
#[derive(Default)]
struct Names(HashMap<u64, Option<String>>);

impl Names {
    fn of(&mut self, valve: &ValveRow) -> String {
        let path = |id| {
            let mounts = Mounts::find().ok()?;
            Some(printable(
                &mounts.by_id(id)?.dir.strip_prefix(mounts.root()).ok()?.to_string_lossy(),
            ))
        };
        match valve.cgroup_id.and_then(|id| self.0.entry(id).or_insert_with(|| path(id)).as_ref()) {
            Some(path) => format!("{} /{path}", valve.address),
            None => valve.address.to_string(),
        }
    }
}
