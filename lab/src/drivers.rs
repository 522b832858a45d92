//! Applications on real drivers: the programs in `lab/drivers`.
//!
//! Each [`Driver`] takes libpq's variables, and asks one query after another until it is killed:
//! on a lone connection, then on one from its pool. It discards both, so the pool keeps connecting.
//! Each outcome is a line that starts with `connect: ` or `pool: `, then says `ok` or the error.

use std::{path::Path, process::Command};

pub use programs::PYTHON;
use programs::{jar, npm_prefix};

use crate::{Lab, wire::Destination};

const JARS: [&str; 4] = ["postgresql", "HikariCP", "slf4j-api", "slf4j-nop"];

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
    /// Of PostgreSQL.
    pub const ALL: [Self; 5] =
        [Self::Psql, Self::Psycopg, Self::Asyncpg, Self::Jdbc, Self::NodePostgres];

    /// The ways in which its program gets a connection.
    pub fn ways(self) -> &'static [&'static str] {
        if self == Self::Psql { &["connect"] } else { &["connect", "pool"] }
    }

    pub fn command(self, lab: &Lab) -> Command {
        let (interpreter, program) = match self {
            Self::Psql => ("sh", "psql.sh"),
            Self::Psycopg => (PYTHON, "with_psycopg.py"),
            Self::Asyncpg => (PYTHON, "with_asyncpg.py"),
            Self::Jdbc => ("java", "WithHikari.java"),
            Self::NodePostgres => ("node", "with_pg.js"),
            Self::Pymysql => return pymysql(lab, "SELECT 0"),
        };
        program_on(lab, &[interpreter], program)
    }

    /// Its program in `lab/drivers/play`, which plays a plan of requests through its pool.
    pub(crate) fn player(self, lab: &Lab) -> Option<Command> {
        let (interpreter, program): (&[_], _) = match self {
            Self::Psql => return None,
            Self::Psycopg => (&[PYTHON, "-B"], "play/with_psycopg.py"),
            Self::Asyncpg => (&[PYTHON, "-B"], "play/with_asyncpg.py"),
            // The second compiler would take the clients' CPU in the middle of a measurement.
            Self::Jdbc => (&["java", "-XX:TieredStopAtLevel=1"], "play/WithHikari.java"),
            Self::NodePostgres => (&["node"], "play/with_pg.js"),
            Self::Pymysql => (&[PYTHON, "-B"], "play/with_pymysql.py"),
        };
        Some(program_on(lab, interpreter, program))
    }
}

fn program_on(lab: &Lab, interpreter: &[&str], program: &str) -> Command {
    let mut command = lab.client_program(interpreter[0]);
    command
        .args(&interpreter[1..])
        .arg(crate_dir().join("drivers").join(program))
        .env("HOME", lab.dir())
        .env("MYSQL_PWD", mysql_password(lab))
        .env("PGCLIENTENCODING", "UTF8")
        .env("CLASSPATH", JARS.map(|name| jar(name).display().to_string()).join(":"))
        .env("NODE_PATH", npm_prefix().join("node_modules"));
    command
}

/// One of the Python programs for other servers. `SERVER` holds the address to reach.
pub fn python(lab: &Lab, program: &str) -> Command {
    let mut command = lab.client_program(PYTHON);
    command
        .arg(crate_dir().join("drivers").join(program))
        .env("SERVER", lab.address.ip().to_string());
    command
}

/// PyMySQL, set to reach the lab's MariaDB. `work` is a query that its dialogues build on.
pub fn pymysql(lab: &Lab, work: &str) -> Command {
    let mut command = python(lab, "with_pymysql.py");
    command.env("MYSQL_PWD", mysql_password(lab)).env("WORK", work);
    command.envs(lab.database.tls().map(|version| ("TLS", version.name())));
    command
}

fn mysql_password(lab: &Lab) -> String {
    match lab.destination() {
        Destination::Mysql(target) => target.password,
        _ => String::new(),
    }
}

fn crate_dir() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}
