//! A throw-away MariaDB, from Debian's binaries, or the MySQL whose `mysqld` is in `DBWEIR_MYSQL`.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use anyhow::{Result, bail};

use super::{Kind, chosen};
use crate::{
    Lab,
    place::{Place, give_to_server},
    postgres::PASSWORD,
    process::{Process, Run},
    scope::Scope,
    wait,
    wire::{Destination, mysql::Target},
};

const SERVER: &str = "/usr/sbin/mariadbd";
pub const PORT: u16 = 3306;
pub const USER: &str = "lab";
pub const DATABASE: &str = "lab";

/// Nothing waits for a disk, and a storm with no gate does not get its host blocked.
const SETTINGS: &str = "
    --no-defaults --innodb-log-file-size=32M --innodb-flush-method=nosync
    --innodb-flush-log-at-trx-commit=2 --innodb-doublewrite=0 --innodb-use-native-aio=0
    --max-connections=1000 --max-connect-errors=1000000
";

/// The same for MySQL.
const MYSQL_SETTINGS: &str = "
    --no-defaults --innodb-flush-method=nosync --innodb-flush-log-at-trx-commit=2 --sync-binlog=0
    --innodb-doublewrite=0 --innodb-use-native-aio=0 --innodb-redo-log-capacity=32M --mysqlx=0
    --max-connections=1000 --max-connect-errors=1000000 --log-bin-trust-function-creators
";

/// The lab's own client speaks only `mysql_native_password`, which MySQL has dropped.
pub(super) fn password() -> &'static str {
    if is_mysql() { "" } else { PASSWORD }
}

fn settings() -> Vec<String> {
    let base =
        chosen(Kind::Mariadb).map(|it| format!("--basedir={}", it.with_file_name("..").display()));
    let settings = if base.is_some() { MYSQL_SETTINGS } else { SETTINGS };
    settings.split_whitespace().map(String::from).chain(base).collect()
}

/// Whether the server is Oracle's.
pub fn is_mysql() -> bool {
    chosen(Kind::Mariadb).is_some()
}

/// A table for a `FROM`, whose column `seq` counts from one.
pub fn numbers(count: u64) -> String {
    if !is_mysql() {
        return format!("{DATABASE}.seq_1_to_{count}");
    }
    format!(
        "(SELECT a.n * 1000 + b.n - 1000 AS seq FROM {DATABASE}.numbers a, {DATABASE}.numbers b
          WHERE a.n <= {} AND b.n <= 1000 HAVING seq <= {count}) AS numbers",
        count.div_ceil(1000)
    )
}

/// One row of `0`. The servers answer a kill of `BENCHMARK` with that too, so it is a scan.
pub(super) fn spin(turns: u64) -> String {
    if !is_mysql() {
        let all = numbers(99_999_999_999);
        return format!("SELECT count(*) FROM {all} WHERE seq <= {turns} AND seq % 2 = 2");
    }
    format!(
        "SELECT count(*) FROM {DATABASE}.numbers a, {DATABASE}.numbers b
         WHERE a.n <= {side} AND b.n <= {side} AND a.n + b.n = 0",
        side = turns.isqrt()
    )
}

/// MySQL has no engine that counts.
const MYSQL_NUMBERS: &str = "SET cte_max_recursion_depth = 30000;
    CREATE TABLE IF NOT EXISTS lab.numbers (n int PRIMARY KEY) AS WITH RECURSIVE c (n) AS \
    (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 30000) SELECT n FROM c;\n";

/// Runs its arguments with the file `$0` for `/etc/hosts`.
const WITH_HOSTS: &str = r#"mount --no-mtab --bind "$0" /etc/hosts && exec "$@""#;

/// Makes the server's files, and returns the command that starts it.
pub(super) fn prepare(lab: &Lab, place: &Place) -> Result<Command> {
    let data = lab.dir().join("mariadb");
    Command::new("cp").arg("-a").arg(template(place)?).arg(&data).run()?;
    let password = password();
    let accounts = format!(
        "CREATE DATABASE IF NOT EXISTS {DATABASE};
        CREATE USER IF NOT EXISTS {USER} IDENTIFIED BY '{password}';
        GRANT ALL ON *.* TO {USER} WITH GRANT OPTION;\n{}",
        if is_mysql() { MYSQL_NUMBERS } else { "" }
    );

    // The server counts a host's errors only if its address has a name.
    let names = (1..=254).map(|number| format!("192.0.2.{number} host-{number}\n"));
    let server = place.unprivileged(super::server(lab, Kind::Mariadb, SERVER)?)?;
    let mut command = place.command("unshare");
    command
        .current_dir("/")
        .args(["--mount", "sh", "-c", WITH_HOSTS])
        .arg(lab.write_file("hosts", &String::from_iter(names))?)
        .arg(server.get_program())
        .args(server.get_args())
        .args(settings())
        .args(["--socket=socket", "--log-bin=binlog", "--server-id=1", &format!("--port={PORT}")])
        .arg(format!("--datadir={}", data.display()))
        .arg(format!("--tmpdir={}", data.display()))
        .arg(format!("--init-file={}", lab.write_file("accounts.sql", &accounts)?.display()));
    if let Some(version) = lab.database.tls() {
        let certificates = lab.database.certificates()?;
        command.args([
            format!("--tls-version={}", version.name()),
            format!("--ssl-ca={}", certificates.authority.display()),
            format!("--ssl-cert={}", certificates.server.display()),
            format!("--ssl-key={}", certificates.server_key.display()),
            "--require-secure-transport".into(),
        ]);
    }
    Ok(command)
}

/// Fresh system tables, made once for all the labs of this process.
fn template(place: &Place) -> Result<&'static Path> {
    static TEMPLATE: OnceLock<Scope> = OnceLock::new();
    if let Some(made) = TEMPLATE.get() {
        return Ok(made.dir());
    }
    let scope = Scope::new()?;
    give_to_server(scope.dir())?;
    let (installer, arguments): (_, &[_]) = match chosen(Kind::Mariadb) {
        Some(server) => (server, &["--initialize-insecure"]),
        None => ("mariadb-install-db".into(), &["--skip-test-db", "--skip-name-resolve"]),
    };
    place
        .unprivileged(installer)?
        .args(settings())
        .args(arguments)
        .arg(format!("--datadir={}", scope.dir().display()))
        .run()?;
    Ok(TEMPLATE.get_or_init(|| scope).dir())
}

impl Lab {
    /// Makes an account with every privilege and a database, and gives the way to both.
    pub fn mariadb_account(&self, user: &str, database: &str) -> Result<Destination> {
        let Destination::Mysql(usual) = self.destination() else { bail!("there is no MariaDB") };
        self.ask(&format!("CREATE DATABASE IF NOT EXISTS {database}"))?;
        self.ask(&format!("CREATE USER IF NOT EXISTS {user} IDENTIFIED BY '{}'", password()))?;
        self.ask(&format!("GRANT ALL ON *.* TO {user}"))?;
        Ok(Destination::Mysql(Target { user: user.into(), database: database.into(), ..usual }))
    }

    /// One of MariaDB's client programs, set to reach it from the clients' host.
    pub fn mariadb_tool(&self, name: &str) -> Command {
        let mut command = self.client_program(name);
        command
            .args(["--no-defaults", &format!("--user={USER}"), &format!("--port={PORT}")])
            .arg(format!("--host={}", self.address.ip()))
            .arg(if self.database.tls().is_some() { "--ssl" } else { "--skip-ssl" })
            .env("MYSQL_PWD", password());
        command
    }
}

/// A second server, on the clients' host.
pub struct Replica {
    pub server: Process,
    place: Place,
    data: PathBuf,
}

impl Replica {
    pub fn client(&self) -> Command {
        let mut command = self.place.command("mariadb");
        command.args(["--no-defaults", "--user=root", "--socket=socket"]).current_dir(&self.data);
        command
    }
}

impl Lab {
    /// Returns once it streams. It retries each second, where the default is a minute.
    pub fn mariadb_replica(&self) -> Result<Replica> {
        let (place, data) = (self.client.clone(), self.dir().join("mariadb-replica"));
        Command::new("cp").arg("-a").arg(template(&place)?).arg(&data).run()?;
        let mut command = place.unprivileged(SERVER)?;
        command
            .args(SETTINGS.split_whitespace())
            .args(["--socket=socket", "--skip-networking", "--server-id=2", "--log-warnings=2"])
            .arg(format!("--datadir={}", data.display()));
        let mut replica =
            Replica { server: Process::start(&mut command, self.dir())?, place, data };
        replica.server.wait_for_log("ready for connections")?;
        let follow = format!(
            "--execute=CHANGE MASTER TO master_host='{}', master_user='{USER}',
            master_password='{PASSWORD}', master_connect_retry=1; START SLAVE",
            self.address.ip()
        );
        replica.client().arg(follow).run()?;
        wait::until("the replica has events", || {
            let status = replica.client().args(["-E", "--execute=SHOW SLAVE STATUS"]).run()?;
            Ok(status.contains("Master_Log_File: binlog"))
        })?;
        Ok(replica)
    }
}
