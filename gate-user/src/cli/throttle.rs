//! `dbweir throttle`

use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::{activity::Target, admission::episodes::Kind, daemon::control::Request};

#[derive(clap::Args)]
#[command(override_usage = "dbweir throttle [OPTIONS] <SHAPE> <N|off>\n       \
    dbweir throttle [OPTIONS] <--user|--application|--address> <NAME> <N|off>")]
#[command(group = clap::ArgGroup::new("client"))]
pub struct Args {
    /// A shape, as `top` and `why` print it, unless a client is named. Then how many of its
    /// statements may run at once: 0 blocks them, and `off` lifts the throttle
    #[arg(required = true, num_args = 1..=2, value_name = "SHAPE N")]
    words: Vec<String>,
    /// Throttle this role's statements
    #[arg(long, group = "client", value_name = "NAME", allow_hyphen_values = true)]
    user: Option<String>,
    /// Throttle the statements of sessions with this application_name
    #[arg(long, group = "client", value_name = "NAME", allow_hyphen_values = true)]
    application: Option<String>,
    /// Throttle the statements from this address or network
    #[arg(long, group = "client", value_name = "ADDR")]
    address: Option<String>,
    /// How long it lasts
    #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    span: Duration,
    /// The gate to throttle at [default: all that run SQL]
    #[arg(long, value_name = "NAME")]
    gate: Option<String>,
    #[command(flatten)]
    daemon: super::Daemon,
}

pub fn run(args: Args) -> Result<()> {
    let clients = [
        (Kind::User, &args.user),
        (Kind::Application, &args.application),
        (Kind::Address, &args.address),
    ];
    let client = clients.into_iter().find_map(|(kind, name)| Some((kind, name.as_ref()?)));
    let ((kind, name), limit) = match (client, &args.words[..]) {
        (Some(client), [limit]) => (client, limit),
        (None, [shape, limit]) => ((Kind::Shape, shape), limit),
        _ => bail!(
            "name a shape or a client, and then a number, as in `dbweir throttle 5f2c81d0 2` or `dbweir throttle --user reports 2`"
        ),
    };
    let target = Target::named(kind, name).map_err(anyhow::Error::msg)?;
    let number = || {
        limit
            .parse()
            .ok()
            .with_context(|| format!("{limit:?} is neither a number of statements nor `off`"))
    };
    let limit = (limit != "off").then(number).transpose()?;
    args.daemon.change(&Request::Throttle { gate: args.gate, target, limit, span: args.span })
}
