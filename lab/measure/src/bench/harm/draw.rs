//! An application from a seed: its clients, their mixes of requests, and how those arrive.
//!
//! Nothing here is measured, so a seed means the same on every machine. Times are in milliseconds.

use std::{fmt, time::Duration};

use fastrand::Rng;
use lab::{
    Lab,
    client::{Arrivals, Client, Part, RequestKind, Requests, Step},
    disk::Pages,
    drivers::Driver,
};

pub const TABLES: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, balance int DEFAULT 0) WITH (fillfactor = 50);
    CREATE TABLE branches (LIKE accounts INCLUDING ALL);
    CREATE TABLE counters (LIKE accounts INCLUDING ALL);
    INSERT INTO accounts SELECT generate_series(0, 9999);
    INSERT INTO branches SELECT generate_series(0, 3);
    INSERT INTO counters VALUES (0)";

pub const MARIADB_TABLES: [&str; 3] = [
    "CREATE TABLE accounts (id int PRIMARY KEY) SELECT seq AS id, 0 AS balance FROM seq_0_to_9999",
    "CREATE TABLE branches (id int PRIMARY KEY) SELECT * FROM accounts WHERE id <= 3",
    "CREATE TABLE counters (id int PRIMARY KEY) SELECT * FROM accounts WHERE id = 0",
];

/// The server picks the row, so that a statement's text repeats and drivers keep it prepared.
const SELECT: &str = "SELECT balance FROM accounts WHERE id = (SELECT (random() * 9999)::int)";
const UPDATE: &str =
    "UPDATE accounts SET balance = balance + 1 WHERE id = (SELECT (random() * 9999)::int)";
const UPDATE_BRANCH: &str =
    "UPDATE branches SET balance = balance + 1 WHERE id = (SELECT (random() * 3)::int)";
const UPDATE_COUNTER: &str = "UPDATE counters SET balance = balance + 1";

/// Roughly what the database spends on a statement that does next to nothing, and on a login.
const ROUND_TRIP: f64 = 0.05;
const LOGIN: f64 = 4.0;

/// A statement of this cost may yield, and so take longer.
const LONG: f64 = 5.0;

/// Of their one CPU. Beyond this the clients would be measured, and not the database.
const MAX_CLIENT_LOAD: f64 = 0.6;

/// Of a pool or the hot row. Beyond this a queue grows even with no gate.
const MAX_OCCUPANCY: f64 = 0.7;

/// The work that looping clients have under way. More would outlast a short run.
const MAX_LOOPING_WORK: f64 = 400.0;

/// A kind that is rarer than this may not come up at all.
const MIN_PER_SECOND: f64 = 2.0;

/// Some runs are longer, for harm that takes seconds to build up.
const LONG_RUN_SHARE: f64 = 0.1;
const LONG_RUN_FACTOR: u32 = 4;

/// The gate does most at saturation, and the shortest run would be over before that shows.
const SATURATED_RUN_FACTOR: u32 = 2;

/// Some draws of clients and load fit no mix. After so many tries, they too are drawn again.
const MIX_TRIES: usize = 200;

/// The share of the applications that wait for `fsync`, and as many find the cache cold.
const STORAGE_SHARE: f64 = 0.12;
/// A cold cache is of so many pages, and the disk fills it in a second. Its readers take this much
/// of the CPU, which is about twice what the disk can serve at first.
pub const COLD_PAGES: u32 = 600;
const COLD_LOAD: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Cached,
    Fsync,
    Cold,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Statement {
    Fixed {
        sql: &'static str,
        cost: f64,
    },
    Cpu(f64),
    /// Of pages that may have to come from the disk.
    Read,
    /// In the server.
    Sleep(f64),
    /// In the client.
    Think(f64),
}

#[derive(Debug, PartialEq)]
pub struct Kind {
    pub name: &'static str,
    weight: f64,
    transaction: bool,
    statements: Vec<Statement>,
}

impl Kind {
    const NAMES: [&str; 10] =
        ["ping", "select", "update", "lookup", "query", "report", "sleep", "orm", "tpcb", "locker"];

    fn draw(name: &'static str, rng: &mut Rng) -> Self {
        use Statement::{Cpu, Fixed, Sleep, Think};
        let fixed = |sql, cost| Fixed { sql, cost };
        let (select, update) = (fixed(SELECT, 0.05), fixed(UPDATE, 0.1));
        let mut statements = match name {
            "ping" => vec![fixed("SELECT 1", 0.0)],
            "select" => vec![select],
            "update" => vec![update],
            "lookup" => vec![Cpu(pick(rng, [0.3, 1.0, 2.0, 3.0]))],
            "query" => vec![Cpu(pick(rng, [6.0, 10.0, 20.0]))],
            "report" => vec![Cpu(pick(rng, [40.0, 70.0, 150.0]))],
            "sleep" => vec![Sleep(pick(rng, [2.0, 10.0, 40.0]))],
            "orm" => {
                let middle = pick(rng, [select, select, Cpu(2.0), Cpu(10.0)]);
                [vec![select; rng.usize(1..=10)], vec![middle, update]].concat()
            }
            "tpcb" => vec![update, select, fixed(UPDATE_BRANCH, 0.1)],
            _ => vec![fixed(UPDATE_COUNTER, 0.1), Cpu(pick(rng, [0.3, 2.0, 10.0]))],
        };
        let transaction = statements.len() > 1 || rng.f64() < 0.25;
        let think = pick(rng, [0.0, 0.0, 1.0, 3.0, 10.0]);
        if think > 0.0 {
            let between = statements.iter().flat_map(|&statement| [Think(think), statement]);
            statements = between.skip(1).collect();
        }
        let mut kind = Self { name, weight: 0.0, transaction, statements };
        // Cheap requests are more of the count, and dear ones more of the work.
        kind.weight = pick(rng, [0.3, 1.0, 3.0]) / kind.cost().max(1.0).sqrt();
        kind
    }

    pub fn is_long(&self) -> bool {
        self.statements.iter().any(|it| matches!(*it, Statement::Cpu(cost) if cost >= LONG))
    }

    fn sum(&self, value: fn(Statement) -> Option<f64>) -> f64 {
        self.statements.iter().copied().filter_map(value).fold(0.0, |sum, it| sum + it)
    }

    fn statement_count(&self) -> f64 {
        self.sum(|it| (!matches!(it, Statement::Think(_))).then_some(1.0))
    }

    fn round_trips(&self) -> f64 {
        self.statement_count() + if self.transaction { 2.0 } else { 0.0 }
    }

    fn cost(&self) -> f64 {
        let work = self.sum(|it| match it {
            Statement::Fixed { cost, .. } | Statement::Cpu(cost) => Some(cost),
            Statement::Read => Some(0.3),
            _ => None,
        });
        work + ROUND_TRIP * self.round_trips()
    }

    fn waiting(&self) -> f64 {
        self.sum(|it| match it {
            Statement::Sleep(span) | Statement::Think(span) => Some(span),
            _ => None,
        })
    }

    /// How long it holds a connection, when the CPU is as busy as `load`.
    fn duration(&self, load: f64) -> f64 {
        self.waiting() + self.cost() / (1.0 - load).max(0.25)
    }

    fn for_lab(&self, lab: &Lab) -> RequestKind {
        let span = |millis: f64| Duration::from_secs_f64(millis / 1e3);
        let query = |sql: &str| {
            Step::Query(if lab.services.is_empty() { sql.into() } else { in_mariadb(sql) })
        };
        let steps = self.statements.iter().map(|&statement| match statement {
            Statement::Fixed { sql, .. } => query(sql),
            Statement::Cpu(cost) => Step::Query(lab.cpu_query(span(cost))),
            Statement::Read => Step::Query(Pages::query(COLD_PAGES)),
            Statement::Sleep(millis) => query(&format!("SELECT pg_sleep({})", millis / 1e3)),
            Statement::Think(millis) => Step::Pause(span(millis)),
        });
        let kind = RequestKind::steps(self.name, Vec::from_iter(steps));
        kind.weight(self.weight).in_transaction(self.transaction)
    }
}

/// There `rand()` is drawn anew for each row, and the clock only once.
fn in_mariadb(sql: &str) -> String {
    let sql = sql.replace("(SELECT (random() *", "crc32(now(6)) % (1 +");
    sql.replace("::int)", "").replace("pg_sleep", "sleep")
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({:.1}ms", self.name, self.cost())?;
        if self.transaction {
            write!(f, " txn:{}", self.statement_count())?;
        }
        if self.waiting() > 0.0 {
            write!(f, " waits:{}ms", self.waiting())?;
        }
        f.write_str(")")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Steady,
    /// All arrive in so many waves, which together last for the part `duty` of the run.
    Waves {
        count: u32,
        duty: f64,
    },
    /// Every connection asks again as soon as it is answered.
    Looping,
}

/// One of the application's processes.
#[derive(Debug, PartialEq)]
pub struct Service {
    pub client: Client,
    pub kinds: Vec<Kind>,
    connections: usize,
    tls: bool,
    ping: bool,
    prepared: bool,
    shape: Shape,
    /// Its part of the database's CPU.
    load: f64,
}

impl Service {
    /// With no mix yet.
    fn draw(rng: &mut Rng, load: f64, loops: bool) -> Self {
        let drivers = [Driver::Psycopg, Driver::Asyncpg, Driver::Jdbc, Driver::NodePostgres];
        let driver = Client::Driver(pick(rng, drivers));
        let own = pick(rng, [Client::Pooled, Client::Unpooled, Client::Pgbench]);
        let client = if rng.f64() < 0.6 { driver } else { own };
        let stock = if client == Client::Driver(Driver::Psycopg) { 4 } else { 10 };
        let waves = Shape::Waves { count: pick(rng, [1, 3]), duty: pick(rng, [0.05, 0.3, 0.6]) };
        Self {
            client,
            kinds: Vec::new(),
            connections: pick(rng, [stock, stock, 16, 32]),
            tls: rng.f64() < 0.35,
            ping: client != Client::Unpooled && rng.f64() < 0.35,
            prepared: rng.bool(),
            shape: match client {
                _ if loops => Shape::Looping,
                Client::Pgbench => Shape::Steady,
                _ => pick(rng, [Shape::Steady, waves]),
            },
            load,
        }
    }

    fn of_cold_pages() -> Self {
        let statements = vec![Statement::Read];
        Self {
            client: Client::Pooled,
            kinds: vec![Kind { name: "read", weight: 1.0, transaction: false, statements }],
            connections: 32,
            tls: false,
            ping: false,
            prepared: false,
            shape: Shape::Steady,
            load: COLD_LOAD,
        }
    }

    fn draw_mix(&mut self, rng: &mut Rng) {
        let mut names = Kind::NAMES;
        rng.shuffle(&mut names);
        self.kinds = names[..rng.usize(1..=3)].iter().map(|name| Kind::draw(name, rng)).collect();
    }

    /// Over its requests.
    fn mean(&self, value: impl Fn(&Kind) -> f64) -> f64 {
        let total: f64 = self.kinds.iter().map(|it| it.weight).sum();
        self.kinds.iter().map(|it| it.weight * value(it)).sum::<f64>() / total
    }

    fn cost(&self) -> f64 {
        let login = if self.client == Client::Unpooled { LOGIN } else { 0.0 };
        self.mean(Kind::cost) + login + if self.ping { ROUND_TRIP } else { 0.0 }
    }

    fn per_millisecond(&self) -> f64 {
        self.load / self.cost()
    }

    /// Requests per millisecond of each kind, times `value`.
    fn flow(&self, value: impl Fn(&Kind) -> f64) -> f64 {
        self.per_millisecond() * self.mean(value)
    }

    fn client_load(&self) -> f64 {
        // Roughly, for each request and for each of its round trips.
        let (request, round_trip) = match self.client {
            Client::Pgbench => (0.0, 0.025),
            Client::Unpooled => (1.5, 0.07),
            Client::Pooled | Client::Driver(Driver::Jdbc) => (0.03, 0.07),
            Client::Driver(Driver::Psycopg) => (0.4, 0.35),
            Client::Driver(_) => (0.2, 0.12),
        };
        self.flow(|kind| request + round_trip * (kind.round_trips() + f64::from(self.ping)))
    }

    fn fits(&self, total_load: f64) -> bool {
        let rate = |name| 1e3 * self.flow(|kind| f64::from(kind.name == name));
        let connections = self.connections as f64;
        self.kinds.iter().all(|kind| rate(kind.name) >= MIN_PER_SECOND)
            && match self.shape {
                Shape::Looping => connections * self.cost() <= MAX_LOOPING_WORK,
                _ => self.flow(|kind| kind.duration(total_load)) <= MAX_OCCUPANCY * connections,
            }
    }

    fn for_lab(&self, lab: &Lab, span: Duration, seed: u64) -> Part {
        let per_second = 1e3 * self.per_millisecond();
        let arrivals = match self.shape {
            Shape::Steady => Arrivals::Poisson { per_second, span, seed },
            Shape::Waves { count, duty } => {
                Arrivals::Waves { per_second, span, seed, period: span / count, duty }
            }
            Shape::Looping => Arrivals::Looping { clients: self.connections, span },
        };
        let kinds = Vec::from_iter(self.kinds.iter().map(|kind| kind.for_lab(lab)));
        let Self { client, connections, ping, prepared, .. } = *self;
        // Another seed than that of the arrivals, or a request's kind would follow from its gap.
        let seed = Rng::with_seed(seed).u32(..).into();
        let requests = Requests { seed, ping, prepared, ..Requests::patient(arrivals, kinds) };
        let updates = [UPDATE, UPDATE_BRANCH, UPDATE_COUNTER].map(|sql| format!("EXPLAIN {sql}"));
        let warm_up =
            format!("{SELECT}; {}; {}", lab.cpu_query(Duration::ZERO), updates.join("; "));
        Part { client, connections, plaintext: !self.tls, warm_up, requests }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.client)?;
        if self.client != Client::Unpooled || self.shape == Shape::Looping {
            write!(f, ":{}", self.connections)?;
        }
        let prepared = self.prepared && !matches!(self.client, Client::Driver(_));
        for (is, word) in [(self.tls, " tls"), (self.ping, " pings"), (prepared, " prepared")] {
            f.write_str(if is { word } else { "" })?;
        }
        let rate = 1e3 * self.per_millisecond();
        match self.shape {
            Shape::Steady => write!(f, " {rate:.0}/s")?,
            Shape::Waves { count, duty } => write!(f, " {rate:.0}/s waves:{count}x{duty}")?,
            Shape::Looping => f.write_str(" looping")?,
        }
        self.kinds.iter().try_for_each(|kind| write!(f, " {kind}"))
    }
}

#[derive(Debug, PartialEq)]
pub struct Drawn {
    pub services: Vec<Service>,
    pub span: Duration,
    pub storage: Storage,
    /// Of the database's CPU. At 1, the first service loops and takes what the others leave.
    load: f64,
    seed: u64,
}

impl Drawn {
    pub fn new(seed: u64, span: Duration) -> Self {
        let mut rng = Rng::with_seed(seed);
        let long_run = rng.f64() < LONG_RUN_SHARE;
        loop {
            let load = pick(&mut rng, [0.3, 0.5, 0.7, 0.9, 1.0, 1.0]);
            let count = pick(&mut rng, [1, 2, 2, 3]);
            // Where the first service loops, it must be left enough to saturate the CPU with.
            let shares = [pick(&mut rng, [2.0, 4.0, 8.0]), 1.0, 1.0];
            let total: f64 = shares[..count].iter().sum();
            let services = Vec::from_iter((0..count).map(|index| {
                Service::draw(&mut rng, load * shares[index] / total, load == 1.0 && index == 0)
            }));
            let span = match (long_run, load == 1.0) {
                (true, _) => LONG_RUN_FACTOR * span,
                (false, true) => SATURATED_RUN_FACTOR * span,
                (false, false) => span,
            };
            let mut drawn = Self { services, span, storage: Storage::Cached, load, seed };
            for _ in 0..MIX_TRIES {
                drawn.services.iter_mut().for_each(|service| service.draw_mix(&mut rng));
                if drawn.fits() {
                    return drawn.with_storage(rng.f64());
                }
            }
        }
    }

    /// Python's drivers become PyMySQL, and the others the lab's own pool. Where that prepares, it
    /// prepares, executes and closes each query.
    pub fn for_mariadb(mut self, tls: bool) -> Self {
        // The lab has a slow disk only for PostgreSQL.
        if std::mem::replace(&mut self.storage, Storage::Cached) == Storage::Cold {
            self.services.pop();
        }
        for service in &mut self.services {
            service.tls = tls;
            service.client = match service.client {
                Client::Driver(Driver::Psycopg | Driver::Asyncpg) => {
                    Client::Driver(Driver::Pymysql)
                }
                Client::Unpooled => Client::Unpooled,
                _ => Client::Pooled,
            };
        }
        self
    }

    fn with_storage(mut self, chance: f64) -> Self {
        if chance < STORAGE_SHARE {
            self.storage = Storage::Fsync;
        } else if chance < 2.0 * STORAGE_SHARE {
            self.storage = Storage::Cold;
            self.services.push(Service::of_cold_pages());
        }
        self
    }

    /// Whether the database handles it well alone, and the lab can offer it.
    fn fits(&self) -> bool {
        let holding = |kind: &Kind| f64::from(kind.name == "locker") * kind.duration(self.load);
        let open = self.services.iter().filter(|it| it.shape != Shape::Looping);
        self.services.iter().all(|it| it.fits(self.load))
            && self.services.iter().map(Service::client_load).sum::<f64>() <= MAX_CLIENT_LOAD
            && open.map(|it| it.flow(holding)).sum::<f64>() <= MAX_OCCUPANCY
    }

    pub fn parts(&self, lab: &Lab) -> Vec<Part> {
        let mut seeds = Rng::with_seed(self.seed);
        self.services.iter().map(|it| it.for_lab(lab, self.span, seeds.u64(..))).collect()
    }
}

impl fmt::Display for Drawn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x for {:?}", self.load, self.span)?;
        f.write_str(match self.storage {
            Storage::Cached => "",
            Storage::Fsync => " fsync",
            Storage::Cold => " cold",
        })?;
        self.services.iter().try_for_each(|service| write!(f, "; {service}"))
    }
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(seed: u64) -> Drawn {
        Drawn::new(seed, Duration::from_secs(1))
    }

    #[test]
    fn the_seed_decides_the_application() {
        assert_eq!(draw(1), draw(1));
        assert_ne!(draw(1).services, draw(2).services);
    }

    #[test]
    fn a_hundred_seeds_leave_nothing_out() {
        let all = Vec::from_iter((1..=100).map(|seed| draw(seed).to_string()));
        let clients = ["psycopg", "asyncpg", "hikari", "node", "pgbench", "pool", "logins"];
        let traits = [
            "tls", "pings", "prepared", "txn", "waits", "waves", "looping", "0.3x", "0.9x",
            "fsync", "cold",
        ];
        let kinds = Kind::NAMES.map(|name| format!("{name}("));
        for word in clients.into_iter().chain(traits).chain(kinds.iter().map(|it| &**it)) {
            let seeds = all.iter().filter(|it| it.contains(word)).count();
            assert!(seeds >= 8, "{word} is in {seeds} seeds");
        }
    }
}
