//! The load generator, aimed at a server of the user's choice.

use std::{env, net::SocketAddr, thread, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use humantime::parse_duration;
use indicatif::{ProgressBar, ProgressStyle};
use lab::{
    client::{Arrivals, Clients, Load, Report, RunningLoad},
    wire::{
        postgres::Target,
        scram::Password,
        tls::{Tls, Version},
    },
};

use crate::table;

#[derive(Args)]
pub struct Options {
    /// The server, as IP:PORT. If it asks for SCRAM, the password is taken from PGPASSWORD
    address: SocketAddr,
    /// Require this version of TLS, 1.2 or 1.3, and count a reset login as refused. The server's
    /// certificate is not verified
    #[arg(long, value_name = "VERSION")]
    tls: Option<Version>,
    /// New connections per second, on average
    #[arg(long)]
    rate: f64,
    #[arg(long, default_value_t = 15)]
    seconds: u64,
    #[arg(long, default_value = "SELECT 1")]
    query: String,
    #[arg(long, default_value = "postgres")]
    user: String,
    #[arg(long, default_value = "postgres")]
    database: String,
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

pub fn run(options: Options) -> Result<()> {
    let span = Duration::from_secs(options.seconds);
    ensure!(options.rate > 0.0 && options.rate.is_finite(), "--rate must be above 0");
    ensure!(options.onset < span, "--seconds must be longer than --onset");
    let patience = options.patience.unwrap_or(2 * options.deadline);
    let load = Load {
        arrivals: Arrivals::Poisson { per_second: options.rate, span, seed: options.seed },
        query: options.query,
        deadline: options.deadline,
        patience: (!options.never_give_up).then_some(patience),
    };
    let target = Target {
        address: options.address,
        user: options.user,
        database: options.database,
        password: env::var("PGPASSWORD").ok().as_deref().map(Password::new),
        tls: options.tls.map(Tls::negotiated),
    };
    let clients = Clients::here()?;
    let report = watch(load.start(&clients, target))?;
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
