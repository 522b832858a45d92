//! A shop's ordinary traffic, for something to go wrong beside.

use std::time::Duration;

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests, RunningLoad, Step},
    gate::Gate,
    process::Signal,
    wait::{self, HANG},
};
use serde_json::Value;

use super::attached;
use crate::support::ms;

/// Without the index, a lookup takes some tens of milliseconds.
const SCHEMA: [&str; 3] = [
    "CREATE TABLE orders AS SELECT n AS customer, n % 97 AS total FROM generate_series(1, 300000) n",
    "CREATE INDEX by_customer ON orders (customer)",
    "VACUUM ANALYZE orders",
];
pub const DROP_INDEX: &str = "DROP INDEX by_customer";

/// The gate needs some seconds of calm to compare with.
const CALM: Duration = ms(3500);
const DEADLINE: Duration = ms(500);
const POOL: usize = 24;

pub struct Shop {
    pub pages: RunningLoad,
    _lookups: RunningLoad,
}

impl Shop {
    /// Starts a gate with this config and the traffic, and returns once that is the usual.
    pub fn open(lab: &Lab, config: &str) -> Result<(Self, Gate)> {
        SCHEMA.iter().try_for_each(|sql| lab.ask(sql).map(drop))?;
        let pool = pool_of(lab, "web")?;
        let lookup = RequestKind::new("lookup", |rng| {
            let customer = rng.u32(1..300_000);
            vec![Step::Query(format!("SELECT sum(total) FROM orders WHERE customer = {customer}"))]
        });
        let gate = attached(lab, config)?;
        let (pages, _lookups) = (offer(&pool, page(lab), 100.0), offer(&pool, lookup, 200.0));
        wait::until("the gate knows what is usual", || Ok(pages.elapsed() > CALM))?;
        assert_eq!(episodes(&gate)?, [Value::Null; 0], "the usual traffic is an overload");
        Ok((Self { pages, _lookups }, gate))
    }
}

pub fn page(lab: &Lab) -> RequestKind {
    RequestKind::query("page", lab.cpu_query(ms(2)))
}

pub fn pool_of(lab: &Lab, application: &str) -> Result<Connections> {
    let pool = Connections::pool(&lab.clients, lab.target(), POOL)?;
    pool.warm_up(&format!("SET application_name = $name${application}$name$"))
}

pub fn offer(pool: &Connections, kind: RequestKind, per_second: f64) -> RunningLoad {
    Requests::new(Arrivals::steady(per_second, HANG), [kind], DEADLINE).start(pool)
}

/// The newest first.
pub fn episodes(gate: &Gate) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(gate.why()?["episodes"].take())?)
}

pub fn present_episode(gate: &Gate) -> Result<Value> {
    wait::until_some("an episode has begun", || {
        Ok(episodes(gate)?.into_iter().find(|episode| episode["ongoing"] == true))
    })
}

pub fn crash_and_restart(lab: &Lab, mut gate: Gate, config: &str) -> Result<Gate> {
    gate.daemon.end(Signal::SIGKILL)?;
    attached(lab, config)
}
