//! Keeps the probe on the server's libssl for as long as it is worth its cost.

use std::path::PathBuf;

use anyhow::{Context, Result};
use gate_common::table::Pacing;
use tracing::info;

use crate::{
    admission::{Load, Probing},
    daemon::state::GateState,
    kernel::{
        discover::Server,
        hooks::{Hooks, Links},
        libssl,
        table::Mark,
    },
};

/// Without a probe the gate still works, but never parks a request under TLS.
#[derive(Default)]
pub struct Probe {
    /// With the offset to probe. None if it cannot be probed.
    library: Option<(PathBuf, u64)>,
    links: Option<Links>,
    probing: Probing,
    /// The total at the last tick.
    turns: Mark,
}

impl Probe {
    pub fn start(server: &Server, state: &GateState, hooks: &mut Hooks) -> Self {
        let mut probe =
            Self { turns: Mark(state.table.sum(|stats| &stats.tls_turns)), ..Self::default() };
        if !state.table.protocol().facts().parks_requests {
            return probe;
        }
        let trouble = server
            .libssl()
            .and_then(|library| probe.attach(library, hooks))
            .err()
            .map(|error| format!("{error:#}"));
        if let Some(trouble) = &trouble {
            info!(gate = state.name(), "requests under TLS will not be parked: {trouble}");
        }
        state.table.set_probe_resting(false);
        *state.tls_unreadable.lock().unwrap() = trouble;
        probe
    }

    fn attach(&mut self, library: PathBuf, hooks: &mut Hooks) -> Result<()> {
        let (links, offset) = libssl::probe_point(&library)
            .and_then(|offset| Ok((hooks.probe_tls(&library, offset)?, offset)))
            .context("the server's libssl cannot be probed, which takes CAP_SYS_ADMIN")?;
        (self.links, self.library) = (Some(links), Some((library, offset)));
        Ok(())
    }

    pub fn tick(&mut self, load: &Load, state: &GateState, hooks: &mut Hooks) {
        let Some((library, offset)) = &self.library else { return };
        let turns = state.table.sum(|stats| &stats.tls_turns);
        let needed = state.table.pacing() != Pacing::Off
            || state.classes().iter().any(|class| class.elastic);
        let wanted = self.probing.update(load, self.turns.advance(turns), needed);
        if !wanted {
            state.table.set_probe_resting(true);
            self.links = None;
        } else if self.links.is_none() {
            // It fails only if the server has gone, and its successor gets a probe of its own.
            self.links = hooks.probe_tls(library, *offset).ok();
            state.table.set_probe_resting(self.links.is_none());
        }
    }
}
