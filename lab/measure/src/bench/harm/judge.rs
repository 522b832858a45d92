//! Whether an application was harmed, or only unlucky.

use std::{collections::BTreeMap, fmt};

use lab::client::Report;

use super::draw::{Drawn, Kind, Service};
use crate::{
    bench::{
        Pair,
        row::{median, percentile},
    },
    table::figure,
};

const MIN_THROUGHPUT: f64 = 0.95;
const MAX_P99: f64 = 1.25;
/// For a kind with a long statement, which may yield.
const MAX_LONG_P99: f64 = 2.0;

/// How often a seed that keeps missing is measured. Once most of these miss, so does their median.
pub const MAX_PAIRS: u32 = 5;

/// One side of a pair.
pub struct Run {
    /// Or failed in any other way.
    pub refused: usize,
    pub messages: BTreeMap<String, usize>,
    throughput: f64,
    /// For each of [`kinds`]; not a number for one that did not come up.
    p99s: Vec<f64>,
}

fn kinds(drawn: &Drawn) -> impl Iterator<Item = (usize, &Service, &Kind)> {
    let services = drawn.services.iter().enumerate();
    services.flat_map(|(index, it)| it.kinds.iter().map(move |kind| (index, it, kind)))
}

impl Run {
    pub fn of(drawn: &Drawn, reports: &[Report]) -> Self {
        let mut run =
            Self { refused: 0, messages: BTreeMap::new(), throughput: 0.0, p99s: Vec::new() };
        for (index, _, kind) in kinds(drawn) {
            let report = reports[index].of(kind.name);
            let all = report.total();
            run.refused += all.unanswered();
            // Kind by kind, or the last report's lateness would count against every lookup.
            run.throughput += report.throughput(drawn.span);
            run.p99s.push(percentile(&all.answer_latency, 99));
            for (message, count) in all.refusals.into_iter().chain(all.errors) {
                *run.messages.entry(message).or_default() += count;
            }
        }
        run
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let p99s = Vec::from_iter(self.p99s.iter().map(|&it| figure(it))).join(", ");
        write!(f, "{}/s; p99s of {p99s} ms", figure(self.throughput))?;
        self.messages
            .iter()
            .try_for_each(|(message, count)| write!(f, "; {count} heard {message:?}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Fine,
    /// The median misses its bound, but the baseline's own runs differ by as much.
    Unclear,
    Harm,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fine => "ok",
            Self::Unclear => "noisy",
            Self::Harm => "HARM",
        })
    }
}

/// A figure of which less is better, over all pairs.
#[derive(Clone)]
pub struct Figure {
    name: String,
    pub ratio: f64,
    bound: f64,
    without: f64,
    with: f64,
    verdict: Verdict,
    decided: bool,
}

impl Figure {
    /// `None` if no pair has both values.
    fn of(name: String, bound: f64, pairs: impl IntoIterator<Item = (f64, f64)>) -> Option<Self> {
        let known = pairs.into_iter().filter(|(without, with)| !(without + with).is_nan());
        let (without, with): (Vec<_>, Vec<_>) = known.unzip();
        let worst_without = without.iter().copied().reduce(f64::max)?;
        // Of logarithms, so that between a half and a double the median is 1.
        let logs = Vec::from_iter(with.iter().zip(&without).map(|(a, b)| (a / b).ln()));
        let ratio = median(&logs).exp();
        let verdict = if ratio <= bound {
            Verdict::Fine
        } else if median(&with) <= worst_without {
            Verdict::Unclear
        } else {
            Verdict::Harm
        };
        let misses = logs.iter().filter(|&&log| log > bound.ln()).count();
        let decided = 2 * misses > MAX_PAIRS as usize;
        let (without, with) = (median(&without), median(&with));
        Some(Self { name, ratio, bound, without, with, verdict, decided })
    }
}

pub struct Judgement {
    pub verdict: Verdict,
    /// More pairs would change nothing.
    pub settled: bool,
    pub refused: usize,
    pub throughput: f64,
    /// The p99 that is nearest to its bound, or farthest beyond it.
    pub worst: Figure,
    pairs: usize,
}

impl Judgement {
    pub fn of(drawn: &Drawn, pairs: &[Pair<Run>]) -> Self {
        let p99s = kinds(drawn).enumerate().filter_map(|(index, (_, service, kind))| {
            Figure::of(
                format!("{} {}", service.client, kind.name),
                if kind.is_long() { MAX_LONG_P99 } else { MAX_P99 },
                pairs.iter().map(|it| (it.without.p99s[index], it.with.p99s[index])),
            )
        });
        let times = pairs.iter().map(|it| (1.0 / it.without.throughput, 1.0 / it.with.throughput));
        let time = Figure::of("throughput".into(), 1.0 / MIN_THROUGHPUT, times);
        let time = time.expect("there is a pair, and a throughput is a number");
        let p99s = Vec::from_iter(p99s);
        let figures = || p99s.iter().chain([&time]);
        let refused = pairs.iter().map(|it| it.with.refused).sum();
        let verdict = figures().map(|it| it.verdict).fold(Verdict::Fine, Verdict::max);
        let worst = p99s.iter().max_by(|a, b| {
            a.verdict.cmp(&b.verdict).then((a.ratio / a.bound).total_cmp(&(b.ratio / b.bound)))
        });
        Self {
            verdict: if refused > 0 { Verdict::Harm } else { verdict },
            settled: refused > 0 || verdict == Verdict::Fine || figures().any(|it| it.decided),
            refused,
            throughput: 1.0 / time.ratio,
            worst: worst.unwrap_or(&time).clone(),
            pairs: pairs.len(),
        }
    }
}

impl fmt::Display for Judgement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verdict, refused, throughput, pairs, .. } = self;
        let Figure { name, ratio, bound, .. } = &self.worst;
        let [without, with] = [self.worst.without, self.worst.with].map(figure);
        write!(
            f,
            "{verdict:<5} refused {refused}, throughput {throughput:.2}x, \
             p99 {ratio:.2}x of {bound}x ({name}: {without} to {with} ms), pairs {pairs}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(without: &[f64], with: &[f64]) -> Option<(Verdict, bool)> {
        let pairs = without.iter().copied().zip(with.iter().copied());
        Figure::of(String::new(), MAX_P99, pairs).map(|it| (it.verdict, it.decided))
    }

    #[test]
    fn one_bad_run_is_not_harm() {
        assert_eq!(judge(&[10.0, 10.0, 10.0], &[90.0, 11.0, 9.0]), Some((Verdict::Fine, false)));
    }

    #[test]
    fn a_miss_within_the_baselines_own_spread_is_unclear() {
        assert_eq!(judge(&[10.0, 30.0, 10.0], &[20.0; 3]), Some((Verdict::Unclear, false)));
    }

    #[test]
    fn harm_is_decided_only_when_enough_pairs_agree() {
        assert_eq!(judge(&[10.0, 12.0], &[20.0; 2]), Some((Verdict::Harm, false)));
        assert_eq!(judge(&[10.0, 12.0, 11.0], &[20.0, 20.0, 11.0]), Some((Verdict::Harm, false)));
        assert_eq!(judge(&[10.0, 12.0, 11.0], &[20.0; 3]), Some((Verdict::Harm, true)));
    }

    #[test]
    fn a_kind_that_never_came_up_is_not_judged() {
        assert_eq!(judge(&[f64::NAN], &[20.0]), None);
    }
}
