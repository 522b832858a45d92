//! What may stand in front of the database, and how to measure several of them in turn.

use std::fmt;

use anyhow::{Context, Result};
use lab::{
    Lab,
    gate::GateOptions,
    peers::{Peer, Tuning},
};

use super::{
    Bench,
    row::{Row, Target, median},
    workload::{Score, Workload},
};
use crate::table::{self, figure};

/// A sweep cannot tell rates apart that are closer than this, and goes by their latency.
const AS_GOOD: f64 = 0.96;

#[derive(Clone, Copy, PartialEq)]
pub enum Front {
    Nothing,
    /// As the command line has it, which is with default settings.
    Gate,
    FixedLimit(u32),
    Peer(Peer, Tuning),
}

impl fmt::Display for Front {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nothing => f.write_str("no gate"),
            Self::Gate => f.write_str("dbweir"),
            Self::FixedLimit(limit) => write!(f, "limit {limit}"),
            Self::Peer(peer, Tuning { connections, queue, .. }) => {
                let key = if *peer == Peer::Haproxy { "maxconn" } else { "pool" };
                let queue = queue.map(|queue| format!(", {queue:?}")).unwrap_or_default();
                write!(f, "{peer} ({key} {connections}{queue})")
            }
        }
    }
}

/// One front's scores, round by round.
pub struct Scores {
    pub front: Front,
    pub rounds: Vec<Score>,
}

impl Scores {
    pub fn each(&self, value: fn(&Score) -> f64) -> impl Iterator<Item = f64> {
        self.rounds.iter().map(value)
    }

    pub fn rate_against(&self, rival: &Self, target: Target) -> Row {
        let rounds = rival.each(|it| it.per_second).zip(self.each(|it| it.per_second));
        Row::ratio(format!("answers/s against {}", rival.front), rounds, target)
    }

    pub fn p99_against(&self, rival: &Self, target: Target) -> Row {
        let rounds = rival.each(|it| it.p99_millis).zip(self.each(|it| it.p99_millis));
        Row::ratio(format!("p99, ms, against {}", rival.front), rounds, target)
    }

    /// A mean, since a short run counts too few answers for a median to be fine enough.
    pub fn rate(&self) -> f64 {
        self.each(|it| it.per_second).sum::<f64>() / self.rounds.len() as f64
    }

    fn p99(&self) -> f64 {
        median(&Vec::from_iter(self.each(|it| it.p99_millis)))
    }
}

impl Bench<'_> {
    /// Puts `front` before the database, as it is, while `run` lasts.
    pub fn behind<T>(&mut self, front: Front, run: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
        let options = match front {
            Front::Nothing => return run(&self.lab),
            Front::Peer(peer, tuning) => return self.lab.behind(peer, tuning, run),
            Front::Gate => self.gate_options(),
            Front::FixedLimit(limit) => GateOptions { limit: Some(limit), ..self.gate_options() },
        };
        let gate = self.lab.gate_with(&options)?;
        let result = run(&self.lab)?;
        // Asking also proves that the daemon lived through the run.
        let statuses = gate.statuses()?;
        if self.options.log {
            statuses.iter().for_each(|status| eprintln!("{status:?}"));
        }
        Ok(result)
    }

    /// Scores each front once a round. Neighbours run next to each other, and see the least drift.
    pub fn score_in_turns<const N: usize>(
        &mut self,
        fronts: [Front; N],
        workload: &Workload,
        rounds: u32,
    ) -> Result<[Scores; N]> {
        let mut all = fronts.map(|front| Scores { front, rounds: Vec::new() });
        self.play(&mut all, workload, self.rounds(rounds))?;
        Ok(all)
    }

    /// The front with the highest rate, or as good a rate and a lower p99. Its score here is
    /// partly luck, so it must be measured afresh.
    pub fn best_of(&mut self, fronts: &[Front], workload: &Workload, rounds: u32) -> Result<Front> {
        if let [only] = fronts {
            return Ok(*only);
        }
        let mut all =
            Vec::from_iter(fronts.iter().map(|&front| Scores { front, rounds: Vec::new() }));
        self.play(&mut all, workload, rounds)?;
        let best = best(&all).context("no setting gave an answer")?;
        let mut table = table::new(&["sweep", "answers/s", "p99, ms", ""], 1);
        for it in &all {
            let mark = if it.front == best { "best" } else { "" };
            table.add_row([it.front.to_string(), figure(it.rate()), figure(it.p99()), mark.into()]);
        }
        println!("{}\n", table.trim_fmt());
        Ok(best)
    }

    fn play(&mut self, all: &mut [Scores], workload: &Workload, rounds: u32) -> Result<()> {
        for round in 0..rounds {
            let mut order = Vec::from_iter(all.iter_mut());
            // There and back, so that a drifting machine favours nobody.
            if round % 2 == 1 {
                order.reverse();
            }
            for scores in order {
                let score = workload.score(self, scores.front, round);
                scores.rounds.push(score.with_context(|| format!("with {}", scores.front))?);
            }
        }
        Ok(())
    }
}

fn best(all: &[Scores]) -> Option<Front> {
    let highest = all.iter().map(Scores::rate).fold(0.0, f64::max);
    let contenders = all.iter().filter(|it| it.rate() > AS_GOOD * highest);
    let order =
        |a: &&Scores, b: &&Scores| a.p99().total_cmp(&b.p99()).then(b.rate().total_cmp(&a.rate()));
    Some(contenders.min_by(order)?.front)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_decides_only_among_the_fastest() {
        let scores = |(limit, per_second, p99_millis)| Scores {
            front: Front::FixedLimit(limit),
            rounds: vec![Score { per_second, p99_millis, let_down: 0.0 }],
        };
        let all = [(1, 90.0, 10.0), (2, 98.0, 20.0), (4, 100.0, 40.0)].map(scores);
        assert!(best(&all) == Some(Front::FixedLimit(2)));
        assert!(best(&[scores((1, 0.0, f64::NAN))]).is_none());
    }
}
