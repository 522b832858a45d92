//! One statement of a shared pool loses its index: for the demo and the bench alike.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, RequestKind, Requests, RunningLoad, Step},
    services::mariadb,
};

/// What lets the gate refuse statements.
pub const SETTING: &str = "refuse = \"statements\"";

pub const DEADLINE: Duration = Duration::from_millis(500);

/// How long the gate has to find the culprit.
pub const ONSET: Duration = Duration::from_secs(1);

pub const POOL: usize = 32;

pub const DROP_INDEX: &str = "DROP INDEX by_customer";
pub const CREATE_INDEX: &str = "CREATE INDEX by_customer ON orders (customer)";

/// A scan of them takes some tens of milliseconds.
const ORDERS: u32 = 600_000;

/// The other statements take about a fifth of the CPU.
pub const OTHERS_PER_SECOND: f64 = 500.0;
const OTHERS_COST: Duration = Duration::from_micros(300);

#[derive(Clone, Copy)]
pub struct BadQuery {
    /// How many customers the culprit looks up. Without the index, each takes a scan.
    pub lookups: u32,
    pub per_second: f64,
    /// Of the other statements.
    pub shapes: u32,
    /// Clients hang up at the deadline, and try again.
    pub impatient: bool,
}

/// Without its index, the culprit asks for several times the CPU that there is.
pub const USUAL: BadQuery = BadQuery { lookups: 1, per_second: 150.0, shapes: 1, impatient: false };

pub struct Running {
    pub culprit: RunningLoad,
    pub others: RunningLoad,
}

/// For whichever server the lab has.
pub fn drop_index(lab: &Lab) -> String {
    if lab.services.is_empty() { DROP_INDEX.into() } else { format!("{DROP_INDEX} ON orders") }
}

pub fn create_table(lab: &Lab) -> Result<()> {
    if !lab.services.is_empty() {
        // InnoDB scans at a quarter of the speed.
        let numbers = mariadb::numbers(u64::from(ORDERS) / 4);
        let rows = format!("SELECT seq AS customer, seq % 97 AS total FROM {numbers}");
        lab.ask(&format!("CREATE TABLE orders AS {rows}"))?;
        return lab.ask(CREATE_INDEX).map(drop);
    }
    lab.ask(&format!(
        "CREATE TABLE orders AS SELECT n AS customer, n % 97 AS total FROM generate_series(1, {ORDERS}) n"
    ))?;
    lab.ask(CREATE_INDEX)?;
    lab.ask("VACUUM ANALYZE orders").map(drop)
}

impl BadQuery {
    pub fn culprit_sql(self, first_customer: u32) -> String {
        match self.lookups {
            1 => format!("SELECT sum(total) FROM orders WHERE customer = {first_customer}"),
            lookups => format!(
                "SELECT max((SELECT sum(total) FROM orders WHERE customer = {first_customer} + n))
                 FROM generate_series(1, {lookups}) n"
            ),
        }
    }

    pub fn culprit(self) -> RequestKind {
        RequestKind::new("culprit", move |rng| {
            vec![Step::Query(self.culprit_sql(rng.u32(1..ORDERS)))]
        })
    }

    /// Each shape comes in its turn, and differs from the rest in a name near its end.
    pub fn others(self, lab: &Lab) -> RequestKind {
        let (sql, turn) = (lab.cpu_query(OTHERS_COST), AtomicU32::new(0));
        RequestKind::new("others", move |_| {
            let shape = turn.fetch_add(1, Ordering::Relaxed) % self.shapes;
            vec![Step::Query(format!("SELECT * FROM ({sql}) AS shape_{shape}"))]
        })
    }

    /// Starts the application, on a pool of its own.
    pub fn start(self, lab: &Lab, span: Duration) -> Result<Running> {
        Ok(self.start_on(lab, &Connections::pool(&lab.clients, lab.destination(), POOL)?, span))
    }

    pub fn start_on(self, lab: &Lab, pool: &Connections, span: Duration) -> Running {
        let start = |per_second, kind, seed| {
            let arrivals = Arrivals::Poisson { per_second, span, seed };
            let requests = Requests::new(arrivals, [kind], DEADLINE);
            if self.impatient { requests.impatient() } else { requests }.start(pool)
        };
        Running {
            culprit: start(self.per_second, self.culprit(), 2),
            others: start(OTHERS_PER_SECOND, self.others(lab), 3),
        }
    }
}
