//! Applications on real drivers: the programs in `lab/drivers`.
//!
//! Each [`Driver`] takes libpq's variables, and asks one query after another until it is killed:
//! on a lone connection, then on one from its pool. It discards both, so the pool keeps connecting.
//! Each outcome is a line that starts with `connect: ` or `pool: `, then says `ok` or the error.

use std::{path::Path, process::Command};

pub use programs::PYTHON;
use programs::{jar, npm_prefix};

use crate::{
    Lab,
    postgres::{DATABASE, PASSWORD, SUPERUSER},
    wire::Destination,
};

const JARS: [&str; 4] = ["postgresql", "HikariCP", "slf4j-api", "slf4j-nop"];
/// Java's second compiler would take the clients' CPU in the middle of a measurement.
const ONE_COMPILER: &str = "-XX:TieredStopAtLevel=1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    Psql,
    Psycopg,
    Asyncpg,
    Jdbc,
    NodePostgres,
    /// For MariaDB.
    Pymysql,
}

impl Driver {
    pub const OF_POSTGRES: [Self; 5] =
        [Self::Psql, Self::Psycopg, Self::Asyncpg, Self::Jdbc, Self::NodePostgres];

    /// The ways in which its program gets a connection.
    pub fn ways(self) -> &'static [&'static str] {
        if self == Self::Psql { &["connect"] } else { &["connect", "pool"] }
    }

    pub fn command(self, lab: &Lab) -> Command {
        match self {
            Self::Psql => program_on(lab, &["sh"], "psql.sh"),
            Self::Psycopg => python(lab, "with_psycopg.py"),
            Self::Asyncpg => python(lab, "with_asyncpg.py"),
            Self::Jdbc => program_on(lab, &["java"], "WithHikari.java"),
            Self::NodePostgres => program_on(lab, &["node"], "with_pg.js"),
            Self::Pymysql => pymysql(lab, "SELECT 0"),
        }
    }

    /// Its program in `lab/drivers/play`, which plays a plan of requests through its pool.
    pub(crate) fn player(self, lab: &Lab) -> Option<Command> {
        Some(match self {
            Self::Psql => return None,
            Self::Psycopg => python(lab, "play/with_psycopg.py"),
            Self::Asyncpg => python(lab, "play/with_asyncpg.py"),
            Self::Jdbc => program_on(lab, &["java", ONE_COMPILER], "play/WithHikari.java"),
            Self::NodePostgres => program_on(lab, &["node"], "play/with_pg.js"),
            Self::Pymysql => python(lab, "play/with_pymysql.py"),
        })
    }
}

/// It writes no bytecode into the checkout.
pub fn python(lab: &Lab, program: &str) -> Command {
    program_on(lab, &[PYTHON, "-B"], program)
}

/// PyMySQL, set to reach the lab's MariaDB. `work` is a query that its dialogues build on.
pub fn pymysql(lab: &Lab, work: &str) -> Command {
    let mut command = python(lab, "with_pymysql.py");
    command.env("WORK", work).envs(lab.database.tls().map(|version| ("TLS", version.name())));
    command
}

/// Each driver is told the way to the server in variables of its own.
fn program_on(lab: &Lab, interpreter: &[&str], program: &str) -> Command {
    let drivers = Path::new(env!("CARGO_MANIFEST_DIR")).join("drivers");
    let login = format!("user={SUPERUSER}&password={PASSWORD}");
    let mut command = lab.client_program(interpreter[0]);
    command
        .args(&interpreter[1..])
        .arg(drivers.join(program))
        .env("HOME", lab.dir())
        .env("SERVER", lab.address.ip().to_string())
        .env("JDBC_URL", format!("jdbc:postgresql://{}/{DATABASE}?{login}", lab.address))
        .env("PGCLIENTENCODING", "UTF8")
        .env("CLASSPATH", JARS.map(|name| jar(name).display().to_string()).join(":"))
        .env("NODE_PATH", npm_prefix().join("node_modules"))
        .env("PYTHONPATH", drivers);
    if let Destination::Mysql(target) = lab.destination() {
        command.env("MYSQL_PWD", target.password);
    }
    command
}
