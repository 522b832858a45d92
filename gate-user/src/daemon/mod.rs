//! The daemon: three threads for each gate, and a main thread that talks to people.

mod classes;
pub mod control;
mod gate;
mod grant;
mod http;
mod parked;
mod probe;
mod refuser;
mod replicas;
mod report;
mod summary;
mod sweep;
mod tagger;
mod throttle;
mod watch;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use self::gate::{Running, Shared};
use crate::{
    config::Config,
    kernel::{
        privileges::{self, Urgency},
        quota::Quotas,
        sched::Source,
    },
    snapshot::Snapshot,
};

/// The pause after a failed `accept`, which would fail again at once.
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

/// The gates, for those who report on them.
#[derive(Clone)]
struct Gates(Arc<[Arc<Shared>]>);

impl Gates {
    fn snapshot(&self) -> Snapshot {
        Snapshot {
            version: env!("CARGO_PKG_VERSION").into(),
            gates: self.0.iter().map(|gate| gate.snapshot()).collect(),
        }
    }
}

/// Runs until SIGTERM or SIGINT, then lets every waiter in.
pub fn run(config: &Config, sched_source: Option<Source>) -> Result<()> {
    privileges::check()?;
    privileges::allow_many_descriptors()?;
    // A gate is often started on a database that has already collapsed.
    privileges::run(Urgency::Ahead);
    runtime()?.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // Its default would end the daemon with the quotas in place.
        let _hang_up = signal(SignalKind::hangup())?;
        let claims = config.gates.iter().map(gate::Claim::new).collect::<Result<Vec<_>>>();
        // A crashed daemon's quotas are undone even if its database is still down.
        let quotas = (!control::is_served(&config.control_socket))
            .then(|| Quotas::recover(&config.control_socket));
        let (claims, control) = (claims?, control::Server::bind(&config.control_socket)?);
        let mut limits = throttle::Limits::new(
            quotas.context("another daemon is starting or stopping; try again")??,
        );
        claims.iter().for_each(|claim| claim.protect(&mut limits));
        let limits = Arc::new(Mutex::new(limits));
        let metrics =
            tokio::net::TcpListener::bind(config.metrics_listen).await.with_context(|| {
                format!(
                    "cannot serve metrics on {}; choose another address with --metrics-listen",
                    config.metrics_listen
                )
            })?;
        let running = claims
            .into_iter()
            .map(|claim| Running::start(claim, sched_source, limits.clone()))
            .collect::<Result<Vec<_>>>()?;
        privileges::run(Urgency::Fair);

        let gates = Gates(running.iter().map(Running::shared).collect());
        tokio::select! {
            () = control.serve(gates.clone()) => {}
            () = http::serve(metrics, gates.clone()) => {}
            () = summary::log(gates) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        running.iter().for_each(|gate| gate.shared().stop());
        drop(running);
        tracing::info!("stopped; every waiter has been let in");
        Ok(())
    })
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}
