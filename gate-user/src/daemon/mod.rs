//! The daemon: a few threads for each gate, and a main thread that talks to people.

mod act;
mod classes;
mod commands;
mod gate;
mod grant;
mod inbox;
mod mailbox;
mod overrides;
mod runtime;
mod sense;
mod serve;
#[cfg(test)]
mod simulation;
mod state;
mod statements;
mod supervisor;
mod watch;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{Instant, MissedTickBehavior, interval_at},
};
use tracing::{info, warn};

pub use self::{
    act::{guardian::run as guard, refuser::Certificate},
    serve::control,
};
use self::{
    serve::{Gates, http, log},
    supervisor::{Supervised, Supervisor},
};
use crate::{
    config::Config,
    kernel::{
        privileges::{self, Urgency},
        quota::Quotas,
        sched::Source,
        weight,
    },
};

/// Runs until SIGTERM or SIGINT, then lets every waiter in. `file` is where the config came from.
pub fn run(config: &Config, file: Option<PathBuf>, sched_source: Option<Source>) -> Result<()> {
    privileges::check()?;
    privileges::allow_many_descriptors()?;
    privileges::raise_session();
    privileges::forbid_core_dumps()?;
    // A gate is often started on a database that has already collapsed.
    if !privileges::schedule(Urgency::Ahead) {
        warn!(
            "without real-time priority a busy database can starve the daemon, which then lets everything in; give it CAP_SYS_NICE"
        );
    }
    config.warnings.iter().for_each(|warning| warn!("{warning}"));
    runtime::on_this_thread()?.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut hang_up = signal(SignalKind::hangup())?;
        let configured = config.gates.iter().map(Supervised::new).collect::<Result<_>>()?;
        let control = control::Server::bind(&config.control_socket)?;
        weight::recover(&config.control_socket)?;
        let quotas = Quotas::recover(&config.control_socket)?;
        let address = config.metrics_listen;
        let metrics = TcpListener::bind(address).await;
        let metrics = metrics.with_context(|| {
            format!(
                "cannot serve metrics on {address}; choose another address with --metrics-listen"
            )
        })?;
        let supervisor =
            Supervisor::start(configured, file, sched_source, quotas, &config.control_socket);
        let gates = Arc::new(Mutex::new(supervisor?));
        privileges::schedule(Urgency::Fair);
        if config.gates.is_empty() {
            info!("no gate is configured, so nothing is enforced");
        }
        // Without systemd there is nobody to tell.
        let _ = sd_notify::notify(&[NotifyState::Ready]);

        let reloads = async {
            while hang_up.recv().await.is_some() {
                if let Err(error) = gates.lock().unwrap().reload() {
                    warn!("the old config stays: {error:#}");
                }
            }
        };
        tokio::select! {
            () = control.serve(gates.clone()) => {}
            () = http::serve(metrics, gates.clone()) => {}
            () = every_second(&gates) => {}
            () = reloads => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        gates.lock().unwrap().stop();
        info!("stopped; every waiter has been let in");
        Ok(())
    })
}

async fn every_second(gates: &Gates) {
    const SECOND: Duration = Duration::from_secs(1);
    let mut ticks = interval_at(Instant::now() + SECOND, SECOND);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last = gates.lock().unwrap().snapshot();
    loop {
        ticks.tick().await;
        let mut gates = gates.lock().unwrap();
        gates.follow();
        gates.record();
        gates.expire_throttles();
        let now = gates.snapshot();
        log::changes(&last, &now);
        last = now;
        if gates.is_healthy() {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
    }
}
