//! How the clients of a load fared.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use crate::stats::Latencies;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Outcome {
    Answered,
    Late,
    Refused(String),
    TimedOut,
    Failed(String),
    /// A connection that was open is lost.
    Broken(String),
}

#[derive(Clone, Debug)]
pub(super) struct Attempt {
    pub kind: &'static str,
    /// From the start of the load.
    pub arrived: Duration,
    pub latency: Duration,
    /// The client's own pauses, which are no part of the latency.
    pub paused: Duration,
    pub outcome: Outcome,
}

impl Attempt {
    fn ended(&self) -> Duration {
        self.arrived + self.latency + self.paused
    }
}

/// Every client of a load. Times count from its start.
pub struct Report {
    pub(super) attempts: Vec<Attempt>,
}

#[derive(Debug, Default)]
pub struct Summary {
    pub offered: usize,
    /// Within the deadline.
    pub answered: usize,
    pub late: usize,
    pub timed_out: usize,
    /// How often each message was heard.
    pub refusals: BTreeMap<String, usize>,
    pub errors: BTreeMap<String, usize>,
    /// Those of the errors that cost a connection that was open.
    pub broken: usize,
    /// Of all answers, late ones too.
    pub answer_latency: Latencies,
    pub refusal_latency: Latencies,
}

impl Summary {
    pub fn refused(&self) -> usize {
        self.refusal_latency.count()
    }

    pub fn failed(&self) -> usize {
        self.errors.values().sum()
    }

    /// Those that got no answer in time.
    pub fn unanswered(&self) -> usize {
        self.offered - self.answered
    }

    /// Those that got neither an answer in time nor a refusal.
    pub fn let_down(&self) -> usize {
        self.late + self.timed_out + self.failed()
    }

    /// So many of these clients, as a percentage.
    pub fn percent(&self, part: usize) -> f64 {
        100.0 * part as f64 / self.offered as f64
    }
}

impl Report {
    /// One report of several loads, each given with the time at which it started.
    pub fn of_steps(steps: impl IntoIterator<Item = (Duration, Self)>) -> Self {
        let attempts = steps.into_iter().flat_map(|(started, step)| {
            step.attempts.into_iter().map(move |it| Attempt { arrived: started + it.arrived, ..it })
        });
        Self { attempts: attempts.collect() }
    }

    /// The requests of one [`RequestKind`](super::RequestKind).
    pub fn of(&self, kind: &str) -> Self {
        Self { attempts: self.attempts.iter().filter(|it| it.kind == kind).cloned().collect() }
    }

    pub fn total(&self) -> Summary {
        self.summary(Duration::ZERO..Duration::MAX)
    }

    /// The clients that arrived during `window`.
    pub fn summary(&self, window: Range<Duration>) -> Summary {
        let mut summary = Summary::default();
        let (mut answers, mut refusals) = (Vec::new(), Vec::new());
        for attempt in self.attempts.iter().filter(|attempt| window.contains(&attempt.arrived)) {
            summary.offered += 1;
            match &attempt.outcome {
                Outcome::Answered => {
                    summary.answered += 1;
                    answers.push(attempt.latency);
                }
                Outcome::Late => {
                    summary.late += 1;
                    answers.push(attempt.latency);
                }
                Outcome::Refused(message) => {
                    *summary.refusals.entry(message.clone()).or_default() += 1;
                    refusals.push(attempt.latency);
                }
                Outcome::TimedOut => summary.timed_out += 1,
                Outcome::Failed(error) => *summary.errors.entry(error.clone()).or_default() += 1,
                Outcome::Broken(error) => {
                    summary.broken += 1;
                    *summary.errors.entry(error.clone()).or_default() += 1;
                }
            }
        }
        summary.answer_latency = answers.into_iter().collect();
        summary.refusal_latency = refusals.into_iter().collect();
        summary
    }

    /// Answers within the deadline, per second. They count when they come, so that a queue
    /// draining after the window adds nothing.
    pub fn goodput(&self, window: Range<Duration>) -> f64 {
        let answers = self.attempts.iter().filter(|attempt| {
            attempt.outcome == Outcome::Answered && window.contains(&attempt.ended())
        });
        answers.count() as f64 / (window.end - window.start).as_secs_f64()
    }

    /// Answers per second, late ones too, from the start to the last of them or to `at_least`.
    pub fn throughput(&self, at_least: Duration) -> f64 {
        let answers = Vec::from_iter(
            self.attempts
                .iter()
                .filter(|it| matches!(it.outcome, Outcome::Answered | Outcome::Late)),
        );
        let end = answers.iter().map(|it| it.ended()).fold(at_least, Duration::max);
        answers.len() as f64 / end.as_secs_f64()
    }

    /// When the last refusal was heard.
    pub fn last_refusal(&self) -> Option<Duration> {
        let refused = self.attempts.iter().filter(|it| matches!(it.outcome, Outcome::Refused(_)));
        refused.map(Attempt::ended).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn report() -> Report {
        let attempts = [
            (900, 200, Outcome::Answered),
            (1000, 100, Outcome::Answered),
            (1100, 700, Outcome::Late),
            (1200, 30, Outcome::Refused("full".into())),
            (1300, 1000, Outcome::TimedOut),
            (1400, 5, Outcome::Failed("reset".into())),
            (1950, 100, Outcome::Answered),
            (1960, 100, Outcome::Answered),
        ]
        .map(|(arrived, latency, outcome)| Attempt {
            kind: "",
            paused: Duration::ZERO,
            arrived: ms(arrived),
            latency: ms(latency),
            outcome,
        });
        Report { attempts: attempts.into() }
    }

    #[test]
    fn a_summary_goes_by_arrival() {
        let it = report().summary(ms(1000)..ms(2000));
        let counts = [it.offered, it.answered, it.late, it.refused(), it.timed_out, it.failed()];
        assert_eq!(counts, [7, 3, 1, 1, 1, 1]);
        assert_eq!(it.answer_latency.percentile(100), Some(ms(700)));
    }

    #[test]
    fn goodput_and_the_last_refusal_go_by_ending() {
        assert_eq!(report().goodput(ms(1000)..ms(2000)), 2.0);
        assert_eq!(report().last_refusal(), Some(ms(1230)));
    }
}
