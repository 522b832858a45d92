//! Several loads at once, each through a client of its own: the lab's, pgbench, or a real driver.

use std::{cell::RefCell, fmt, time::Duration};

use anyhow::Result;

use super::{Connections, Report, Requests, program::Program, script::Scripted};
use crate::{
    Lab,
    calibration::count_rows,
    drivers::Driver,
    wire::{Destination, postgres::Target},
};

/// All but the lab's own are patient: they know no deadline and no timeout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    Pooled,
    /// A connection for each request.
    Unpooled,
    /// It takes only Poisson or looping arrivals, for whole seconds, and logs in after the start.
    Pgbench,
    /// With its own pool.
    Driver(Driver),
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pooled => "pool",
            Self::Unpooled => "logins",
            Self::Pgbench => "pgbench",
            Self::Driver(Driver::Psql) => "psql",
            Self::Driver(Driver::Psycopg) => "psycopg",
            Self::Driver(Driver::Asyncpg) => "asyncpg",
            Self::Driver(Driver::Jdbc) => "hikari",
            Self::Driver(Driver::NodePostgres) => "node",
            Self::Driver(Driver::Pymysql) => "pymysql",
        })
    }
}

#[derive(Clone)]
pub struct Part {
    pub client: Client,
    pub connections: usize,
    /// It does without TLS, even if the server offers it.
    pub plaintext: bool,
    /// Run on each connection of a pool before the start, but for pgbench's. A new backend's first
    /// statements fill its caches, and would be the p99 of a short run.
    pub warm_up: String,
    pub requests: Requests,
}

impl Part {
    pub fn pooled(connections: usize, requests: Requests) -> Self {
        Self {
            client: Client::Pooled,
            connections,
            plaintext: false,
            warm_up: count_rows(1),
            requests,
        }
    }

    pub fn through(self, client: Client) -> Self {
        Self { client, ..self }
    }

    pub(super) fn encrypts(&self, lab: &Lab) -> bool {
        // The lab's MariaDB requires TLS if it offers it.
        (!self.plaintext || !lab.services.is_empty()) && lab.database.tls().is_some()
    }

    fn destination(&self, lab: &Lab) -> Destination {
        match lab.destination() {
            Destination::Postgres(target) => {
                Target { tls: target.tls.filter(|_| !self.plaintext), ..target }.into()
            }
            other => other,
        }
    }
}

/// Keeps the drivers' processes from one run to the next, since they are slow to start and warm up.
#[derive(Default)]
pub struct Application {
    idle: RefCell<Vec<Program>>,
}

enum Ready {
    Own(Connections),
    Pgbench,
    Program(Program),
}

impl Application {
    /// Opens every pool afresh, starts all parts together, and returns a report for each.
    pub fn run(&self, lab: &Lab, parts: &[Part]) -> Result<Vec<Report>> {
        let ready = parts.iter().map(|part| self.open(lab, part)).collect::<Result<Vec<_>>>()?;
        let mut running = Vec::<Box<dyn FnOnce() -> Result<Report>>>::new();
        for (part, ready) in parts.iter().zip(ready) {
            running.push(match ready {
                Ready::Own(connections) => {
                    let load = part.requests.clone().start(&connections);
                    Box::new(|| load.finish())
                }
                Ready::Pgbench => {
                    let scripted = Scripted::start(lab, part)?;
                    Box::new(|| Ok(scripted.finish()))
                }
                Ready::Program(mut program) => {
                    program.go()?;
                    Box::new(|| {
                        let report = program.finish(&part.requests)?;
                        self.idle.borrow_mut().push(program);
                        Ok(report)
                    })
                }
            });
        }
        running.into_iter().map(|finish| finish()).collect()
    }

    fn open(&self, lab: &Lab, part: &Part) -> Result<Ready> {
        let (clients, target) = (&lab.clients, part.destination(lab));
        // MySQL's sessions queue for each other when they first open a table.
        let least = lab.cpu_query(Duration::from_micros(10));
        let warm_up = if lab.services.is_empty() { &part.warm_up } else { &least };
        Ok(match part.client {
            Client::Pooled => {
                Ready::Own(Connections::pool(clients, target, part.connections)?.warm_up(warm_up)?)
            }
            Client::Unpooled => Ready::Own(Connections::unpooled(clients, target)),
            Client::Pgbench => Ready::Pgbench,
            Client::Driver(driver) => {
                let mut idle = self.idle.borrow_mut();
                let mut program = match idle.iter().position(|it| it.driver == driver) {
                    Some(index) => idle.swap_remove(index),
                    None => Program::start(lab, driver)?,
                };
                program.open(lab, part)?;
                Ready::Program(program)
            }
        })
    }
}
