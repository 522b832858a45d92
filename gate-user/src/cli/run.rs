//! `dbweir run`

use std::{
    io::{self, Write},
    net::SocketAddr,
    num::NonZeroU16,
    path::PathBuf,
};

use anyhow::Result;
use clap::ValueEnum;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::{
    config::{self, Config},
    daemon,
    kernel::sched::Source,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("gates").required(true))]
pub struct Args {
    /// Gate the server that listens on this TCP port, with default settings
    #[arg(long, group = "gates")]
    port: Option<NonZeroU16>,
    /// Read the gates from this file
    #[arg(long, group = "gates", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where other commands reach the daemon [default: /run/dbweir/control.sock]
    #[arg(long, value_name = "PATH")]
    control_socket: Option<PathBuf>,
    /// Where /metrics is served [default: 127.0.0.1:18289]
    #[arg(long, value_name = "ADDR", value_parser = config::listen_address)]
    metrics_listen: Option<SocketAddr>,
    /// How scheduler latency is measured
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    sched_source: SchedSource,
    /// Log more, such as the verifier's reasons for refusing a program
    #[arg(long, short)]
    verbose: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum SchedSource {
    /// Tracepoints where tracing is allowed, and schedstat elsewhere
    Auto,
    Tracepoints,
    Schedstat,
}

/// Standard error, with each entry's syslog priority in front, where the journal looks for it.
struct Journal;

impl MakeWriter<'_> for Journal {
    type Writer = io::StderrLock<'static>;

    fn make_writer(&self) -> Self::Writer {
        io::stderr().lock()
    }

    fn make_writer_for(&self, entry: &Metadata) -> Self::Writer {
        let priority = match *entry.level() {
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        let mut writer = self.make_writer();
        let _ = writer.write_all(priority.as_bytes());
        writer
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut config = match (&args.config, args.port) {
        (Some(path), _) => Config::load(path)?,
        (None, port) => Config::for_port(port.expect("the group requires one of the two")),
    };
    config.control_socket = args.control_socket.unwrap_or(config.control_socket);
    config.metrics_listen = args.metrics_listen.unwrap_or(config.metrics_listen);

    let level = if args.verbose { Level::DEBUG } else { Level::INFO };
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        // A log that cannot be written must not stop the gate.
        .log_internal_errors(false)
        .with_target(false)
        .with_max_level(level);
    // The journal has a clock and priorities of its own.
    if std::env::var_os("JOURNAL_STREAM").is_some() {
        log.without_time().with_level(false).with_writer(Journal).init()
    } else {
        log.init()
    }
    let sched_source = match args.sched_source {
        SchedSource::Auto => None,
        SchedSource::Tracepoints => Some(Source::Tracepoints),
        SchedSource::Schedstat => Some(Source::Schedstat),
    };
    daemon::run(&config, args.config, sched_source)
}
