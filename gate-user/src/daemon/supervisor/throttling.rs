//! Carries out `dbweir throttle`, and says what the throttle matches.

use std::time::Duration;

use anyhow::{Result, ensure};
use gate_common::wire::Protocol;
use tracing::{info, warn};

use super::{Supervised, Supervisor, recorder::RECENT_SECONDS};
use crate::{
    activity::Target,
    admission::{
        Mode,
        episodes::{Kind, shorten},
    },
    config::printable,
    explain::{self, percent},
    servers::Layout,
    snapshot::GateSnapshot,
};

/// Of each kind of what a throttle matches.
const MAX_SHOWN: usize = 3;
/// Of a statement, in characters.
const MAX_TEXT: usize = 100;

impl Supervisor {
    /// A `limit` of None lifts the throttle. Returns the lines for whoever asked.
    pub fn throttle(
        &mut self,
        name: Option<&str>,
        target: &Target,
        limit: Option<u32>,
        span: Duration,
    ) -> Result<Vec<String>> {
        let named = self
            .gates
            .iter()
            .filter(|supervised| name.is_none_or(|it| it == supervised.config.name()));
        let mut gates = Vec::from_iter(named.map(|supervised| (supervised, supervised.snapshot())));
        ensure!(!gates.is_empty(), "there is no such gate; `dbweir status` names them");
        let mut lines = Vec::new();
        if let Some(limit) = limit {
            // The server of a gate that has never been attached may yet turn out to be one.
            gates.retain(|(_, gate)| gate.protocol().is_none_or(Layout::exists_for));
            ensure!(
                !gates.is_empty(),
                "only PostgreSQL's, MariaDB's and MySQL's statements can be throttled"
            );
            let ports = Vec::from_iter(gates.iter().map(|(_, gate)| gate.port));
            let until = explain::timestamp(self.throttles.set(&ports, target, limit, span)?);
            for (supervised, gate) in &gates {
                let line = format!("{}: {target} {} until {until}", gate.name, explain::cap(limit));
                info!("{line}");
                lines.push(line);
                lines.extend(
                    matches(supervised, gate, target)
                        .iter()
                        .map(|it| format!("  {}", printable(it))),
                );
                lines.extend(doubt(gate).map(|it| format!("warning: {it}")));
            }
        } else {
            gates.retain(|(_, gate)| self.throttles.lift(gate.port, target));
            ensure!(!gates.is_empty(), "{target} is not throttled; `dbweir status` shows what is");
            lines.extend(
                gates
                    .iter()
                    .map(|(_, gate)| format!("{}: {target} is no longer throttled", gate.name)),
            );
            lines.iter().for_each(|line| info!("{line}"));
        }
        self.publish_throttles();
        if let Err(error) = self.throttles.save() {
            warn!("{error:#}");
            lines.push(format!("warning: a restart will undo this: {error:#}"));
        }
        Ok(lines)
    }

    /// The file is left as it is: whoever reads it drops what has expired.
    pub fn expire_throttles(&mut self) {
        for (port, target) in self.throttles.expire() {
            info!(port, "the throttle on {target} has expired");
            self.publish_throttles();
        }
    }

    pub(super) fn publish_throttles(&self) {
        for running in self.running() {
            *running.state.throttles.lock().unwrap() = self.throttles.throttles(running.state.port);
        }
    }
}

fn matches(supervised: &Supervised, gate: &GateSnapshot, target: &Target) -> Vec<String> {
    let matched = supervised.recorder.matched_by(target);
    let statement = |shape: &Target| {
        let text = supervised.recorder.text(shape)?;
        Some(format!("{shape}: {}", shorten(text, MAX_TEXT)))
    };
    let rate = matched.total_rate();
    if rate == Default::default() {
        let nothing = format!("it matches nothing that was seen in the last {RECENT_SECONDS} s");
        return [nothing].into_iter().chain(statement(target)).collect();
    }
    let mut lines = vec![format!(
        "in the last {RECENT_SECONDS} s it matched {:.1} statements at a time, which used {} of the CPUs:",
        rate.running + rate.yielding + rate.waiting,
        percent(rate.cpu / gate.cpus),
    )];
    for kind in Kind::ALL {
        let all = matched.ranked(kind);
        let shown =
            all.iter().take(MAX_SHOWN).map(|&(key, _)| statement(key).unwrap_or(key.to_string()));
        let more =
            all.len().checked_sub(MAX_SHOWN + 1).map(|more| format!("and {} more", more + 1));
        let shown = Vec::from_iter(shown.chain(more));
        match kind {
            Kind::Shape => lines.extend(shown),
            _ => lines.extend((!shown.is_empty()).then(|| shown.join(", "))),
        }
    }
    lines
}

/// Why a throttle would do nothing now.
fn doubt(gate: &GateSnapshot) -> Option<&'static str> {
    if gate.mode == Mode::Observe {
        Some("the gate only observes, so this does nothing until `dbweir set mode=enforce`")
    } else if !gate.can_refuse_statements() {
        Some("the gate cannot refuse statements now; `dbweir status` says why")
    } else if gate.protocol() == Some(Protocol::Mysql) {
        Some(
            "on this server only plain reads, with no inner SELECT or view, are stopped, and one of under 2 ms may finish first",
        )
    } else {
        None
    }
}
