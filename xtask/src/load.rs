//! The load generator, aimed at a server of the user's choice.

use std::{env, net::SocketAddr, thread, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use humantime::parse_duration;
use indicatif::{ProgressBar, ProgressStyle};
use lab::{
    client::{Arrivals, Clients, Load, Report, RunningLoad},
    wire::{
        Destination, mysql, postgres,
        scram::Password,
        tls::{Tls, Version},
    },
};

use crate::table;

#[derive(Clone, Copy, ValueEnum)]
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
    /// New connections per second, on average
    #[arg(long)]
    rate: f64,
    #[arg(long, default_value_t = 15)]
    seconds: u64,
    /// SQL, a Redis command, a path to GET, or a line to send [default: SELECT 1, PING or /]
    #[arg(long)]
    query: Option<String>,
    /// [default: postgres, or root for mysql]
    #[arg(long)]
    user: Option<String>,
    /// [default: postgres, or none for mysql]
    #[arg(long)]
    database: Option<String>,
    /// An answer that takes longer is late
    #[arg(long, default_value = "500ms", value_parser = parse_duration)]
    deadline: Duration,
    /// When a client gives up [default: two deadlines]
    #[arg(long, value_parser = parse_duration)]
    patience: Option<Duration>,
    /// Clients wait for as long as it takes
    #[arg(long, conflicts_with = "patience")]
    never_give_up: bool,
    /// Leave the clients of this first stretch out of the totals
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    onset: Duration,
    /// The same seed gives the same arrivals
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Options {
    fn query(&self) -> &str {
        self.query.as_deref().unwrap_or(match self.protocol {
            Protocol::Postgres | Protocol::Mysql => "SELECT 1",
            Protocol::Redis | Protocol::Tcp => "PING",
            Protocol::Http => "/",
        })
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
    let patience = options.patience.unwrap_or(2 * options.deadline);
    let load = Load {
        arrivals: Arrivals::Poisson { per_second: options.rate, span, seed: options.seed },
        query: options.query().into(),
        deadline: options.deadline,
        patience: (!options.never_give_up).then_some(patience),
    };
    let clients = Clients::here()?;
    let report = watch(load.start(&clients, options.destination()?))?;
    table::print_series(&report, span);
    table::print_loads(&[(&options.address.to_string(), &report)], options.onset..span);
    Ok(())
}

/// Shows a load's progress, on a terminal, until it is over.
pub fn watch(load: RunningLoad) -> Result<Report> {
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
    let report = load.finish();
    bar.finish_and_clear();
    report
}
