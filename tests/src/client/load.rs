//! Load in open loop: clients arrive on schedule, however the earlier ones are faring.

use std::{
    iter,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use fastrand::Rng;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    Clients, Task,
    report::{Attempt, Outcome, Report},
};
use crate::{
    wait::HANG,
    wire::{Destination, Link, Refusal},
};

#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    Poisson {
        per_second: f64,
        span: Duration,
        seed: u64,
    },
    /// This many at once.
    Burst(usize),
}

impl Arrivals {
    /// Poisson arrivals that fall the same way in every run.
    pub fn steady(per_second: f64, span: Duration) -> Self {
        Self::Poisson { per_second, span, seed: 1 }
    }

    fn span(self) -> Duration {
        match self {
            Self::Poisson { span, .. } => span,
            Self::Burst(_) => Duration::ZERO,
        }
    }

    /// When each client arrives, from the start.
    fn schedule(self) -> Box<dyn Iterator<Item = Duration> + Send> {
        match self {
            Self::Burst(clients) => Box::new(iter::repeat_n(Duration::ZERO, clients)),
            Self::Poisson { per_second, span, seed } => {
                let (mut rng, mut seconds) = (Rng::with_seed(seed), 0.0);
                Box::new(iter::from_fn(move || {
                    seconds -= (1.0 - rng.f64()).ln() / per_second;
                    Duration::try_from_secs_f64(seconds).ok().filter(|&at| at < span)
                }))
            }
        }
    }
}

/// Clients that each connect, ask one query and leave.
#[derive(Clone, Debug)]
pub struct Load {
    pub arrivals: Arrivals,
    pub query: String,
    /// An answer that takes longer is late, and no part of the goodput.
    pub deadline: Duration,
    /// When a client gives up; `None` for never.
    pub patience: Option<Duration>,
}

impl Load {
    /// Clients that never give up, and for which no answer is late.
    pub fn patient(arrivals: Arrivals, query: String) -> Self {
        Self { arrivals, query, deadline: Duration::MAX, patience: None }
    }

    pub fn start(self, clients: &Clients, destination: impl Into<Destination>) -> RunningLoad {
        let shared = Arc::new(Shared {
            load: self,
            destination: destination.into(),
            start: Instant::now(),
            stop: AtomicBool::new(false),
            attempts: Mutex::default(),
        });
        RunningLoad { task: Task::spawn(clients.handle(), shared.clone().generate()), shared }
    }
}

/// Dropping it abandons its clients.
pub struct RunningLoad {
    shared: Arc<Shared>,
    task: Task<()>,
}

impl RunningLoad {
    pub fn elapsed(&self) -> Duration {
        self.shared.start.elapsed()
    }

    /// How long clients will go on arriving.
    pub fn remaining(&self) -> Duration {
        self.shared.load.arrivals.span().saturating_sub(self.elapsed())
    }

    /// The clients that are done by now.
    pub fn so_far(&self) -> Report {
        self.shared.report()
    }

    /// Waits for every client to arrive and be done.
    pub fn finish(self) -> Result<Report> {
        let limit = self.remaining() + self.shared.load.patience.unwrap_or_default() + HANG;
        self.task.join_within(limit)?;
        Ok(self.shared.report())
    }

    /// Lets no more clients arrive, and waits for those that have.
    pub fn stop(self) -> Result<Report> {
        self.shared.stop.store(true, Ordering::Relaxed);
        self.finish()
    }
}

struct Shared {
    load: Load,
    destination: Destination,
    start: Instant,
    stop: AtomicBool,
    attempts: Mutex<Vec<Attempt>>,
}

impl Shared {
    async fn generate(self: Arc<Self>) {
        let mut clients = JoinSet::new();
        for arrived in self.load.arrivals.schedule() {
            sleep_until(self.start + arrived).await;
            if self.stop.load(Ordering::Relaxed) {
                break;
            }
            clients.spawn(self.clone().attempt(arrived));
            while clients.try_join_next().is_some() {}
        }
        clients.join_all().await;
    }

    async fn attempt(self: Arc<Self>, arrived: Duration) {
        // Timed from the schedule, so that a generator that falls behind flatters nobody.
        let due = self.start + arrived;
        let result = match self.load.patience {
            Some(patience) => timeout_at(due + patience, self.visit()).await.ok(),
            None => Some(self.visit().await),
        };
        let latency = due.elapsed();
        let outcome = match result {
            None => Outcome::TimedOut,
            Some(Ok(())) if latency > self.load.deadline => Outcome::Late,
            Some(Ok(())) => Outcome::Answered,
            Some(Err(outcome)) => outcome,
        };
        self.attempts.lock().unwrap().push(Attempt { arrived, latency, outcome });
    }

    async fn visit(&self) -> Result<(), Outcome> {
        match Link::visit(&self.destination, &self.load.query).await {
            Ok(_) => Ok(()),
            Err(error) if Refusal::inside(&error).is_some() => {
                Err(Outcome::Refused(error.to_string()))
            }
            Err(error) => Err(Outcome::Failed(error.to_string())),
        }
    }

    fn report(&self) -> Report {
        Report { attempts: self.attempts.lock().unwrap().clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(seed: u64) -> Vec<Duration> {
        Arrivals::Poisson { per_second: 1000.0, span: Duration::from_secs(20), seed }
            .schedule()
            .collect()
    }

    #[test]
    fn arrivals_are_poisson() {
        let times = schedule(1);
        assert!((19_500..20_500).contains(&times.len()), "{}", times.len());
        // Of exponential gaps, a share of 1/e is longer than the mean.
        let long = times.windows(2).filter(|pair| pair[1] - pair[0] > Duration::from_millis(1));
        let share = long.count() as f64 / times.len() as f64;
        assert!((0.35..0.39).contains(&share), "{share}");
    }

    #[test]
    fn the_seed_decides_the_schedule() {
        assert_eq!(schedule(1), schedule(1));
        assert_ne!(schedule(1), schedule(2));
    }
}
