//! An application's requests: each waits for a connection, and runs its statements on it.

use std::{io, sync::Arc, time::Duration};

use fastrand::Rng;
use tokio::time::{Instant, timeout_at};

use super::{
    Arrivals, Connections, RunningLoad, Step,
    report::{Attempt, Outcome},
};
use crate::wire::{Link, Refusal, mysql, postgres::ServerError};

pub(super) const PING: &str = "SELECT 1";

type Script = dyn Fn(&mut Rng) -> Vec<Step> + Send + Sync;

#[derive(Clone)]
pub struct RequestKind {
    pub name: &'static str,
    /// Its part of the mix, against the others' weights.
    pub weight: f64,
    /// Between `BEGIN` and `COMMIT`, or `ROLLBACK` after an error.
    pub transaction: bool,
    pub(super) script: Arc<Script>,
}

impl RequestKind {
    /// `script` makes up the steps of each request.
    pub fn new(
        name: &'static str,
        script: impl Fn(&mut Rng) -> Vec<Step> + Send + Sync + 'static,
    ) -> Self {
        Self { name, weight: 1.0, transaction: false, script: Arc::new(script) }
    }

    pub fn steps(name: &'static str, steps: impl Into<Vec<Step>>) -> Self {
        let steps = steps.into();
        Self::new(name, move |_| steps.clone())
    }

    pub fn query(name: &'static str, sql: impl Into<String>) -> Self {
        Self::steps(name, [Step::Query(sql.into())])
    }

    pub fn weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    pub fn in_transaction(self, transaction: bool) -> Self {
        Self { transaction, ..self }
    }
}

/// All its times count from a request's arrival, and leave out the request's own pauses.
#[derive(Clone)]
pub struct Requests {
    pub arrivals: Arrivals,
    pub kinds: Vec<RequestKind>,
    /// Decides the kind of each request, and its values.
    pub seed: u64,
    pub prepared: bool,
    /// Each request first checks its connection, as many pools do.
    pub ping: bool,
    /// An answer that takes longer is late, and no part of the goodput.
    pub deadline: Duration,
    /// When a request that still has no connection gives up; `None` for never.
    pub checkout_timeout: Option<Duration>,
    /// When a request gives up and closes its connection, with no cancel; `None` for never.
    pub timeout: Option<Duration>,
    /// How often it tries again after either timeout.
    pub retries: u32,
}

impl Requests {
    /// Requests that queue for a connection until the deadline, and then wait for their answer.
    pub fn new(arrivals: Arrivals, kinds: impl Into<Vec<RequestKind>>, deadline: Duration) -> Self {
        Self {
            arrivals,
            kinds: kinds.into(),
            seed: 1,
            prepared: false,
            ping: false,
            deadline,
            checkout_timeout: (deadline != Duration::MAX).then_some(deadline),
            timeout: None,
            retries: 0,
        }
    }

    /// Requests that never give up, and for which no answer is late.
    pub fn patient(arrivals: Arrivals, kinds: impl Into<Vec<RequestKind>>) -> Self {
        Self::new(arrivals, kinds, Duration::MAX)
    }

    /// They hang up at the deadline, and try three more times.
    pub fn impatient(self) -> Self {
        Self { timeout: Some(self.deadline), retries: 3, ..self }
    }

    pub fn start(self, connections: &Connections) -> RunningLoad {
        RunningLoad::start(self, connections.clone())
    }

    pub(super) async fn attempt(
        &self,
        connections: &Connections,
        start: Instant,
        arrived: Duration,
        rng: &mut Rng,
    ) -> Attempt {
        let kind = self.draw(rng);
        let steps = (kind.script)(rng);
        let pauses: Duration = steps.iter().filter_map(Step::pause).sum();
        let timeout = self.timeout.map(|timeout| timeout + pauses);
        let mut run = Run { requests: self, kind, steps, paused: Duration::ZERO };
        // Timed from the schedule, so that a generator that falls behind flatters nobody.
        let due = start + arrived;
        let (mut tried, mut result) = (due, Err(Outcome::TimedOut));
        for _ in 0..=self.retries {
            result = within(tried, timeout, run.once(connections, tried)).await.flatten();
            if result != Err(Outcome::TimedOut) {
                break;
            }
            tried = Instant::now();
        }
        let latency = due.elapsed().saturating_sub(run.paused);
        let outcome = match result {
            Ok(()) if latency > self.deadline => Outcome::Late,
            Ok(()) => Outcome::Answered,
            Err(outcome) => outcome,
        };
        Attempt { kind: kind.name, arrived, latency, paused: run.paused, outcome }
    }

    pub(super) fn draw(&self, rng: &mut Rng) -> &RequestKind {
        let mut left = rng.f64() * self.kinds.iter().map(|kind| kind.weight).sum::<f64>();
        let drawn = self.kinds.iter().find(|kind| {
            left -= kind.weight;
            left < 0.0
        });
        drawn.unwrap_or(&self.kinds[0])
    }
}

/// One request under way.
struct Run<'a> {
    requests: &'a Requests,
    kind: &'a RequestKind,
    steps: Vec<Step>,
    paused: Duration,
}

impl Run<'_> {
    async fn once(&mut self, connections: &Connections, tried: Instant) -> Result<(), Outcome> {
        let _turn = within(tried, self.requests.checkout_timeout, connections.turn()).await?;
        let mut link = connections.take().await.map_err(|error| match outcome(error) {
            Outcome::Broken(error) => Outcome::Failed(error),
            other => other,
        })?;
        if self.requests.ping {
            control(&mut link, PING).await?;
        }
        if self.kind.transaction {
            control(&mut link, "BEGIN").await?;
        }
        let result = self.statements(&mut link).await;
        if let Err(error) = &result
            && !survivable(error)
        {
            return result.map_err(outcome);
        }
        if self.kind.transaction {
            control(&mut link, if result.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
        }
        connections.give_back(link).await.and(result).map_err(outcome)
    }

    async fn statements(&mut self, link: &mut Link) -> io::Result<()> {
        for step in &self.steps {
            let start = Instant::now();
            step.take(link, self.requests.prepared).await?;
            if step.pause().is_some() {
                self.paused += start.elapsed();
            }
        }
        Ok(())
    }
}

/// A pool discards a connection on which a ping or transaction control fails, even by a cancel.
async fn control(link: &mut Link, sql: &str) -> Result<(), Outcome> {
    link.ask(sql).await.map(drop).map_err(|error| match Refusal::inside(&error) {
        Some(_) => outcome(error),
        None => Outcome::Broken(format!("{sql}: {error}")),
    })
}

fn survivable(error: &io::Error) -> bool {
    ServerError::inside(error).is_some_and(|said| !said.ends_session())
        || mysql::ServerError::inside(error).is_some()
}

fn outcome(error: io::Error) -> Outcome {
    let cancelled = ServerError::inside(&error).is_some_and(ServerError::is_cancel)
        || mysql::ServerError::inside(&error).is_some_and(mysql::ServerError::is_kill);
    if cancelled || Refusal::inside(&error).is_some() {
        Outcome::Refused(error.to_string())
    } else if survivable(&error) {
        Outcome::Failed(error.to_string())
    } else {
        Outcome::Broken(error.to_string())
    }
}

async fn within<T>(
    from: Instant,
    limit: Option<Duration>,
    work: impl Future<Output = T>,
) -> Result<T, Outcome> {
    match limit {
        Some(limit) => timeout_at(from + limit, work).await.map_err(|_| Outcome::TimedOut),
        None => Ok(work.await),
    }
}
