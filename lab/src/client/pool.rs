//! Pooled connections in closed loop: each starts its next turn when its last is answered.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use tokio::time::sleep;

use super::Task;
use crate::{
    Lab,
    stats::Latencies,
    wire::{Link, postgres::Request},
};

#[derive(Clone)]
pub enum Step {
    Query(String),
    /// SQL with `$1`, `$2`..., and their values.
    Bound(String, Vec<String>),
    /// The client thinks. This is left out of the turn's latency.
    Pause(Duration),
    /// One line of a `COPY FROM STDIN` that a query has begun.
    CopyLine(String),
    CopyDone,
}

impl Step {
    /// With `prepared`, SQL goes as a prepared statement.
    pub(super) async fn take(&self, link: &mut Link, prepared: bool) -> io::Result<()> {
        match (self, link) {
            (Self::Query(sql), Link::Postgres(it)) if prepared => drop(it.execute(sql, &[]).await?),
            (Self::Bound(sql, values), Link::Postgres(it)) if prepared => {
                drop(it.execute(sql, values).await?)
            }
            (Self::Query(sql), Link::Mysql(it)) if prepared => it.execute(sql, &[]).await?,
            (Self::Bound(sql, values), Link::Mysql(it)) if prepared => {
                let marked = (1..=values.len())
                    .rfold(sql.clone(), |sql, number| sql.replace(&format!("${number}"), "?"));
                it.execute(&marked, values).await?
            }
            (Self::Query(sql), link) => drop(link.ask(sql).await?),
            (Self::Bound(sql, values), link) => {
                // From the last, so that `$1` does not match the start of `$10`.
                let sql = values.iter().enumerate().rfold(sql.clone(), |sql, (index, value)| {
                    sql.replace(&format!("${}", index + 1), &format!("'{value}'"))
                });
                link.ask(&sql).await?;
            }
            (Self::Pause(span), _) => sleep(*span).await,
            (Self::CopyLine(line), Link::Postgres(it)) => {
                it.send(&Request::CopyData(line).encode()?).await?
            }
            (Self::CopyDone, Link::Postgres(it)) => drop(it.ask(Request::CopyDone).await?),
            (Self::CopyLine(_) | Self::CopyDone, _) => {
                return Err(io::Error::other("only PostgreSQL has COPY"));
            }
        }
        Ok(())
    }

    pub(super) fn pause(&self) -> Option<Duration> {
        if let Self::Pause(span) = self { Some(*span) } else { None }
    }
}

struct Turn {
    started: Instant,
    latency: Duration,
}

/// Dropping a pool abandons its connections in mid-turn.
pub struct Pool {
    members: Vec<Task<io::Result<Vec<Turn>>>>,
    stop: Arc<AtomicBool>,
}

impl Pool {
    /// Opens every connection, then has each take turns that `script` makes up.
    pub fn start(
        lab: &Lab,
        connections: usize,
        script: impl Fn(&mut Rng) -> Vec<Step> + Clone + Send + 'static,
    ) -> Result<Self> {
        let runtime = lab.clients.handle();
        let stop = Arc::new(AtomicBool::new(false));
        let opened = (0..connections).map(|_| lab.clients.open(lab.destination()));
        let opened = opened.collect::<Result<Vec<_>>>()?;
        let members = opened.into_iter().zip(0..).map(|(mut connection, seed)| {
            let (script, stop) = (script.clone(), stop.clone());
            Task::spawn(runtime, async move {
                let mut rng = Rng::with_seed(seed);
                let mut turns = Vec::new();
                while !stop.load(Ordering::Relaxed) {
                    let steps = script(&mut rng);
                    turns.push(take_turn(&mut connection, steps).await?);
                }
                connection.close().await?;
                Ok(turns)
            })
        });
        Ok(Self { members: members.collect(), stop })
    }

    /// A pool whose every turn is the same query.
    pub fn looping(lab: &Lab, connections: usize, sql: String) -> Result<Self> {
        Self::start(lab, connections, move |_| vec![Step::Query(sql.clone())])
    }

    /// Lets the turns under way finish, and returns the latency of all. Any error fails it.
    pub fn stop(self) -> Result<Latencies> {
        Ok(self.turns()?.into_iter().map(|turn| turn.latency).collect())
    }

    /// Like [`Pool::stop`], leaving out the turns that were over before `from`.
    pub fn stop_since(self, from: Instant) -> Result<Latencies> {
        let turns = self.turns()?.into_iter().filter(|turn| turn.started + turn.latency >= from);
        Ok(turns.map(|turn| turn.latency).collect())
    }

    /// Leaves in mid-turn, like a drop, but fails if a connection has met an error.
    pub fn abandon(self) -> Result<()> {
        for member in self.members.into_iter().filter(|member| member.work.is_finished()) {
            member.join()??;
        }
        Ok(())
    }

    fn turns(self) -> Result<Vec<Turn>> {
        self.stop.store(true, Ordering::Relaxed);
        let mut turns = Vec::new();
        for member in self.members {
            turns.extend(member.join()??);
        }
        Ok(turns)
    }
}

async fn take_turn(link: &mut Link, steps: Vec<Step>) -> io::Result<Turn> {
    let mut turn = Turn { started: Instant::now(), latency: Duration::ZERO };
    for step in steps {
        let start = Instant::now();
        step.take(link, false).await?;
        if step.pause().is_none() {
            turn.latency += start.elapsed();
        }
    }
    Ok(turn)
}
