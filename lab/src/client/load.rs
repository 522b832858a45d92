//! Load in open loop: clients arrive on schedule, however the earlier ones are faring.

use std::{
    collections::HashMap,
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
    task::{self, JoinSet},
    time::{Instant, sleep_until},
};

use super::{
    Clients, Connections, RequestKind, Requests, Task,
    report::{Attempt, Outcome, Report},
};
use crate::{wait::HANG, wire::Destination};

#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    Poisson {
        per_second: f64,
        span: Duration,
        seed: u64,
    },
    /// Poisson arrivals, squeezed into the start of each period: the part of it that is `duty`.
    Waves {
        per_second: f64,
        span: Duration,
        seed: u64,
        period: Duration,
        duty: f64,
    },
    /// This many, evenly spaced.
    Even {
        clients: u32,
        span: Duration,
    },
    /// This many at once.
    Burst(usize),
    /// This many at once, in closed loop: each comes again as soon as it is done.
    Looping {
        clients: usize,
        span: Duration,
    },
}

impl Arrivals {
    /// Poisson arrivals that fall the same way in every run.
    pub fn steady(per_second: f64, span: Duration) -> Self {
        Self::Poisson { per_second, span, seed: 1 }
    }

    pub(super) fn span(self) -> Duration {
        match self {
            Self::Poisson { span, .. }
            | Self::Waves { span, .. }
            | Self::Even { span, .. }
            | Self::Looping { span, .. } => span,
            Self::Burst(_) => Duration::ZERO,
        }
    }

    /// When each client arrives, from the start.
    pub(super) fn schedule(self) -> Box<dyn Iterator<Item = Duration> + Send> {
        match self {
            Self::Burst(clients) | Self::Looping { clients, .. } => {
                Box::new(iter::repeat_n(Duration::ZERO, clients))
            }
            Self::Even { clients, span } => Box::new((0..clients).map(move |n| span * n / clients)),
            Self::Waves { per_second, span, seed, period, duty } => {
                Box::new(Self::Poisson { per_second, span, seed }.schedule().map(move |at| {
                    let periods = at.div_duration_f64(period);
                    period.mul_f64(periods.floor() + duty * periods.fract())
                }))
            }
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
        let kind = RequestKind::query("visit", self.query);
        let requests = Requests::new(self.arrivals, [kind], self.deadline);
        Requests { timeout: self.patience, ..requests }
            .start(&Connections::unpooled(clients, destination))
    }
}

/// Dropping it abandons its clients.
pub struct RunningLoad {
    shared: Arc<Shared>,
    task: Task<()>,
}

impl RunningLoad {
    pub(super) fn start(requests: Requests, connections: Connections) -> Self {
        let shared = Arc::new(Shared {
            requests,
            connections,
            start: Instant::now(),
            stop: AtomicBool::new(false),
            ledger: Mutex::default(),
        });
        Self { task: Task::spawn(shared.connections.runtime(), shared.clone().generate()), shared }
    }

    pub fn elapsed(&self) -> Duration {
        self.shared.start.elapsed()
    }

    /// How long clients will go on arriving.
    pub fn remaining(&self) -> Duration {
        self.shared.requests.arrivals.span().saturating_sub(self.elapsed())
    }

    /// The clients that are done by now.
    pub fn so_far(&self) -> Report {
        self.shared.report()
    }

    /// Waits for every client to arrive and be done.
    pub fn finish(self) -> Result<Report> {
        let limit = self.remaining() + self.shared.requests.timeout.unwrap_or_default() + HANG;
        self.task.join_within(limit)?;
        Ok(self.shared.report())
    }

    /// Ends it now. Those that still wait count as timed out, under a kind with no name.
    pub fn abandon(self) -> Report {
        let (now, ledger) = (self.elapsed(), self.shared.ledger.lock().unwrap());
        let waiting = ledger.waiting.values().map(|&arrived| Attempt {
            kind: "",
            arrived,
            latency: now.saturating_sub(arrived),
            paused: Duration::ZERO,
            outcome: Outcome::TimedOut,
        });
        Report { attempts: ledger.done.iter().cloned().chain(waiting).collect() }
    }

    /// Lets no more clients arrive, and waits for those that have.
    pub fn stop(self) -> Result<Report> {
        self.stop_arrivals();
        self.finish()
    }

    pub fn stop_arrivals(&self) {
        self.shared.stop.store(true, Ordering::Relaxed);
    }
}

struct Shared {
    requests: Requests,
    connections: Connections,
    start: Instant,
    stop: AtomicBool,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    done: Vec<Attempt>,
    /// When the request arrived that each client is waiting for.
    waiting: HashMap<task::Id, Duration>,
}

impl Shared {
    async fn generate(self: Arc<Self>) {
        let (mut clients, mut seeds) = (JoinSet::new(), Rng::with_seed(self.requests.seed));
        for arrived in self.requests.arrivals.schedule() {
            sleep_until(self.start + arrived).await;
            if self.stop.load(Ordering::Relaxed) {
                break;
            }
            clients.spawn(self.clone().client(arrived, seeds.fork()));
            while clients.try_join_next().is_some() {}
        }
        clients.join_all().await;
    }

    async fn client(self: Arc<Self>, mut arrived: Duration, mut rng: Rng) {
        loop {
            self.ledger.lock().unwrap().waiting.insert(task::id(), arrived);
            let attempt = self.requests.attempt(&self.connections, self.start, arrived, &mut rng);
            let attempt = attempt.await;
            let mut ledger = self.ledger.lock().unwrap();
            ledger.waiting.remove(&task::id());
            ledger.done.push(attempt);
            arrived = self.start.elapsed();
            let loops =
                matches!(self.requests.arrivals, Arrivals::Looping { span, .. } if arrived < span);
            if !loops || self.stop.load(Ordering::Relaxed) {
                return;
            }
        }
    }

    fn report(&self) -> Report {
        Report { attempts: self.ledger.lock().unwrap().done.clone() }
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
    fn waves_keep_the_rate_and_leave_gaps() {
        let (span, period) = (Duration::from_secs(20), Duration::from_secs(1));
        let waves = Arrivals::Waves { per_second: 1000.0, span, seed: 1, period, duty: 0.25 };
        assert_eq!(waves.schedule().count(), schedule(1).len());
        assert_eq!(waves.schedule().map(|at| at.subsec_millis()).max(), Some(249));
    }

    #[test]
    fn the_seed_decides_the_schedule() {
        assert_eq!(schedule(1), schedule(1));
        assert_ne!(schedule(1), schedule(2));
    }
}
