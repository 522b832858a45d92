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
    activity::Target,
    admission::episodes::{Kind, Usage},
    daemon::control::Request,
    health::UsageRow,
    kernel::cgroup::Mounts,
    snapshot::{Crowd, Snapshot},
};

/// The daemon's figures change this often.
const REFRESH: Duration = Duration::from_secs(1);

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
        let addresses = names.addresses(crowd);
        terminal.draw(|frame| {
            Screen { gate, crowd, addresses, history: &histories[&gate.port] }.draw(frame)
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
    /// The crowd's addresses with their waiters, and with the cgroups of those on this host.
    fn addresses(&mut self, crowd: &Crowd) -> Vec<(String, UsageRow)> {
        let ranked = crowd.usage.iter().filter(|row| Kind::of(&row.who) == Kind::Address);
        let mut rows = Vec::from_iter(ranked.map(|row| (row.who.name(), row.clone())));
        for valve in &crowd.valves {
            let who = Target::Address(valve.address.to_canonical().into());
            let at = rows.iter().position(|(_, row)| row.who == who).unwrap_or_else(|| {
                rows.push((who.name(), UsageRow { who, statement: None, usage: Usage::default() }));
                rows.len() - 1
            });
            let (label, row) = &mut rows[at];
            row.usage.waiting += valve.waiters as f64;
            label.extend(
                valve.cgroup_id.and_then(|id| self.path(id)).map(|path| format!(" /{path}")),
            );
        }
        rows
    }

    fn path(&mut self, id: u64) -> Option<&str> {
        let find = || {
            let mounts = Mounts::find().ok()?;
            Some(mounts.by_id(id)?.dir.strip_prefix(mounts.root()).ok()?.display().to_string())
        };
        self.0.entry(id).or_insert_with(find).as_deref()
    }
}
