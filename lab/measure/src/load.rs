//! The load generator, aimed at a server of the user's choice.

use std::{env, net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use humantime::parse_duration;
use indicatif::{ProgressBar, ProgressStyle};
use lab::{
    client::{Arrivals, Clients, Connections, Report, RequestKind, Requests, RunningLoad},
    wire::{
        Destination, mysql, postgres,
        scram::Password,
        tls::{Tls, Version},
    },
};

use crate::table;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Protocol {
    Postgres,
    Mysql,
    Redis,
    Http,
    /// Any bytes in return are an answer, and a reset is a refusal
    Tcp,
}

#[derive(Args)]
pub struct Options {
    /// The server, as IP:PORT. A password is taken from PGPASSWORD (for SCRAM) or MYSQL_PWD (for
    /// mysql_native_password)
    address: SocketAddr,
    #[arg(long, value_enum, default_value_t = Protocol::Postgres)]
    protocol: Protocol,
    /// Require this version of TLS, 1.2 or 1.3, of postgres or mysql. The server's certificate is
    /// not verified, and a login that postgres resets counts as refused
    #[arg(long, value_name = "VERSION")]
    tls: Option<Version>,
    /// Requests per second, on average
    #[arg(long)]
    rate: f64,
    #[arg(long, default_value_t = 15)]
    seconds: u64,
    /// SQL, a Redis command, a path to GET, or a line to send. Of several, each request takes one
    /// at random, and each gets a column of its own [default: SELECT 1, PING or /]
    #[arg(long)]
    query: Vec<String>,
    /// Keep this many connections open, for which requests queue until their deadline [default: a
    /// new connection for each request]
    #[arg(long, value_name = "SIZE", value_parser = value_parser!(u16).range(1..))]
    pool: Option<u16>,
    /// Put each query between BEGIN and COMMIT, for postgres or mysql
    #[arg(long)]
    transaction: bool,
    /// Send prepared statements, for postgres
    #[arg(long)]
    prepared: bool,
    /// [default: postgres, or root for mysql]
    #[arg(long)]
    user: Option<String>,
    /// [default: postgres, or none for mysql]
    #[arg(long)]
    database: Option<String>,
    /// An answer that takes longer is late
    #[arg(long, default_value = "500ms", value_parser = parse_duration)]
    deadline: Duration,
    /// When a client gives up, and closes its connection [default: two deadlines]
    #[arg(long, value_parser = parse_duration)]
    patience: Option<Duration>,
    /// Clients wait for as long as it takes
    #[arg(long, conflicts_with = "patience")]
    never_give_up: bool,
    /// How often a client that gave up tries again
    #[arg(long, default_value_t = 0, conflicts_with = "never_give_up")]
    retries: u32,
    /// Leave the clients of this first stretch out of the totals
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    onset: Duration,
    /// The same seed gives the same arrivals
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Options {
    fn kinds(&self) -> Result<Vec<RequestKind>> {
        let sql = matches!(self.protocol, Protocol::Postgres | Protocol::Mysql);
        ensure!(sql || !self.transaction, "--transaction is only for postgres and mysql");
        let default = [match self.protocol {
            Protocol::Postgres | Protocol::Mysql => "SELECT 1",
            Protocol::Redis | Protocol::Tcp => "PING",
            Protocol::Http => "/",
        }
        .to_owned()];
        let queries = if self.query.is_empty() { &default[..] } else { &self.query };
        let kinds = queries.iter().zip(1..).map(|(query, number)| {
            RequestKind::query(format!("query {number}").leak(), query)
                .in_transaction(self.transaction)
        });
        Ok(kinds.collect())
    }

    fn destination(&self) -> Result<Destination> {
        let (address, tls) = (self.address, self.tls.map(Tls::negotiated));
        let (user, database) = (self.user.as_deref(), self.database.as_deref());
        Ok(match self.protocol {
            Protocol::Postgres => Destination::Postgres(postgres::Target {
                unix_socket: None,
                address,
                user: user.unwrap_or("postgres").into(),
                database: database.unwrap_or("postgres").into(),
                password: env::var("PGPASSWORD").ok().as_deref().map(Password::new),
                tls,
            }),
            Protocol::Mysql => Destination::Mysql(mysql::Target {
                address,
                user: user.unwrap_or("root").into(),
                database: database.unwrap_or_default().into(),
                password: env::var("MYSQL_PWD").unwrap_or_default(),
                tls,
            }),
            _ if tls.is_some() || user.or(database).is_some() => {
                bail!("--tls, --user and --database are only for postgres and mysql")
            }
            Protocol::Redis => Destination::Redis(address),
            Protocol::Http => Destination::Http(address),
            Protocol::Tcp => Destination::Tcp(address),
        })
    }
}

pub fn run(options: Options) -> Result<()> {
    let span = Duration::from_secs(options.seconds);
    ensure!(options.rate > 0.0 && options.rate.is_finite(), "--rate must be above 0");
    ensure!(options.onset < span, "--seconds must be longer than --onset");
    let (postgres, reusable) =
        (options.protocol == Protocol::Postgres, options.protocol != Protocol::Http);
    ensure!(postgres || !options.prepared, "--prepared is only for postgres");
    ensure!(reusable || options.pool.is_none(), "--pool is not for http");
    let Options { rate: per_second, seed, prepared, deadline, retries, .. } = options;
    let (kinds, gives_up) = (options.kinds()?, !options.never_give_up);
    let requests = Requests {
        // Not that of the arrivals, or a request's query would follow from its gap.
        seed: !seed,
        prepared,
        checkout_timeout: gives_up.then_some(deadline),
        timeout: gives_up.then(|| options.patience.unwrap_or(2 * deadline)),
        retries,
        ..Requests::new(Arrivals::Poisson { per_second, span, seed }, kinds.clone(), deadline)
    };
    let (clients, destination) = (Clients::here()?, options.destination()?);
    let connections = match options.pool {
        Some(size) => {
            Connections::pool(&clients, destination, size.into()).context("cannot fill the pool")?
        }
        None => Connections::unpooled(&clients, destination),
    };
    let report = watch(requests.start(&connections))?;
    table::print_series(&report, span);
    let address = options.address.to_string();
    let each = Vec::from_iter(kinds.iter().map(|kind| (kind.name, report.of(kind.name))));
    let mut columns = vec![(&*address, &report)];
    if each.len() > 1 {
        columns.extend(each.iter().map(|(name, report)| (*name, report)));
    }
    table::print_loads(&columns, options.onset..span);
    Ok(())
}

/// Shows a load's progress, on a terminal, until it is over.
pub fn watch(load: RunningLoad) -> Result<Report> {
    show_progress(&load)?;
    load.finish()
}

/// Returns when its last client has arrived.
pub fn show_progress(load: &RunningLoad) -> Result<()> {
    let style = ProgressStyle::with_template("  {bar:24} {pos}/{len} s  {msg}")?;
    let bar = ProgressBar::new(load.remaining().as_secs_f64().round() as u64).with_style(style);
    while !load.remaining().is_zero() {
        let it = load.so_far().total();
        bar.set_position(load.elapsed().as_secs());
        bar.set_message(format!(
            "{} in time, {} late, {} refused, {} timed out",
            it.answered,
            it.late,
            it.refused(),
            it.timed_out
        ));
        thread::sleep(load.remaining().min(Duration::from_millis(500)));
    }
    bar.finish_and_clear();
    Ok(())
}
