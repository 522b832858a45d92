//! A soak: checked transactions and storms, while one fault follows another.
//!
//! It goes in rounds, each of which has every fault once, a storm and a quiet point. The seed decides
//! their order, their settings and the transactions. In the second half no fault ends the daemon,
//! since only one that lives long can show a leak.

mod faults;
mod leaks;
mod ledger;
mod traffic;
mod transfer;

use std::{
    collections::BTreeMap,
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

pub use faults::Fault;
pub use leaks::{Aging, Growth};

use crate::{
    Lab,
    bpf::BpfObject,
    footprint::Footprint,
    gate::{Gate, GateOptions, Status},
    process::Signal,
    wait,
    wire::tls::Version,
};
use traffic::{Paused, Traffic};

/// With fewer in a round, on average, the soak has proved too little.
const MIN_PARKED_REQUESTS: usize = 50;
const MIN_SHED: usize = 20;

/// How long a fault is put off, so that it finds the gate at work.
const TO_PARK: Duration = Duration::from_secs(2);
const TO_SHED: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub elapsed: Duration,
    pub faults: BTreeMap<Fault, usize>,
    /// Those that struck while somebody was parked.
    pub faults_with_waiters: usize,
    /// Those that struck while some weight was lowered.
    pub faults_with_yielders: usize,
    pub quiet_points: usize,
    pub acknowledged: usize,
    pub unacknowledged: usize,
    pub logins: usize,
    pub refused: usize,
    pub statements_refused: usize,
    pub logins_cut_short: usize,
    pub ended_by_restart: usize,
    /// By the daemons' own counts.
    pub parked_requests: usize,
    pub parked_connections: usize,
    pub shed: usize,
    pub fail_open: usize,
    /// Of the daemon that lived through the second half.
    pub aging: Aging,
    pub violations: Vec<String>,
}

struct Soak {
    traffic: Traffic,
    gate: Gate,
    lab: Lab,
    rng: Rng,
    start: Instant,
    rounds: usize,
    /// Of the present daemon, at quiet points.
    footprints: Vec<Footprint>,
    /// What dead daemons had in the kernel.
    remains: Vec<BpfObject>,
    report: Report,
}

/// Ends with the first round that is over after `duration`, or that has a violation. `progress` is
/// called after each, and lacks the counts of the daemon that is running.
pub fn run(seed: u64, duration: Duration, progress: impl FnMut(&Report)) -> Result<Report> {
    let mut rng = Rng::with_seed(seed);
    let lab = Lab::encrypted(if rng.bool() { Version::Tls12 } else { Version::Tls13 })?;
    let mut soak = Soak {
        gate: start_gate(&lab)?,
        traffic: Traffic::start(&lab, seed)?,
        lab,
        rng,
        start: Instant::now(),
        rounds: 0,
        footprints: Vec::new(),
        remains: Vec::new(),
        report: Report::default(),
    };
    if let Err(error) = soak.endure(duration, progress).and_then(|()| soak.close()) {
        soak.traffic.shared.books().violations.push(format!("{error:#}"));
    }
    soak.update_report();
    if !soak.report.violations.is_empty() {
        let log = soak.gate.daemon.log();
        let lines = Vec::from_iter(log.lines());
        eprintln!(
            "The daemon's last words:\n{}",
            lines[lines.len().saturating_sub(20)..].join("\n")
        );
    }
    Ok(soak.report)
}

fn start_gate(lab: &Lab) -> Result<Gate> {
    // Any setting makes for a config file, without which there is nothing to reload.
    let settings = "mode = \"enforce\"".into();
    lab.gate_with(&GateOptions { settings, quiet: true, ..GateOptions::default() })
}

impl Soak {
    fn endure(&mut self, duration: Duration, mut progress: impl FnMut(&Report)) -> Result<()> {
        let survivable = Fault::ALL.into_iter().filter(|fault| !fault.ends_the_daemon());
        for (faults, end) in
            [(Fault::ALL.into(), duration / 2), (Vec::from_iter(survivable), duration)]
        {
            self.footprints.clear();
            loop {
                self.round(faults.clone())?;
                self.update_report();
                progress(&self.report);
                if !self.report.violations.is_empty() {
                    return Ok(());
                }
                if self.start.elapsed() >= end {
                    break;
                }
            }
        }
        Ok(())
    }

    fn round(&mut self, mut faults: Vec<Fault>) -> Result<()> {
        self.rounds += 1;
        self.rng.shuffle(&mut faults);
        // Whatever limits the faults will choose, each round has requests parked.
        self.gate.set("limit=4")?;
        let before = self.status()?.parked_requests;
        self.hope_for(TO_SHED, |status| status.parked_requests >= before + MIN_PARKED_REQUESTS)?;
        let first = self.rng.usize(..=faults.len() / 2);
        let stormy = first..first + faults.len() / 2;
        for (turn, fault) in faults.into_iter().enumerate() {
            // A restart would release a connection that hangs, and a slot that has leaked.
            if fault == Fault::DatabaseRestart {
                self.quiet_point()?;
            }
            self.traffic.shared.storm.store(stormy.contains(&turn), SeqCst);
            if turn == stormy.start {
                let before = self.status()?.shed;
                self.hope_for(TO_SHED, |status| status.shed >= before + 2 * MIN_SHED)?;
            }
            self.linger(0..400);
            let with_waiters = self.hope_for(TO_PARK, |status| status.waiters > 0)?;
            self.report.faults_with_yielders += usize::from(self.status()?.yielding > 0);
            self.inflict(fault).with_context(|| format!("in round {}, {fault:?}", self.rounds))?;
            *self.report.faults.entry(fault).or_default() += 1;
            self.report.faults_with_waiters += usize::from(with_waiters);
        }
        Ok(())
    }

    /// The gate may have a reason not to oblige, such as an open breaker.
    fn hope_for(&mut self, patience: Duration, holds: impl Fn(&Status) -> bool) -> Result<bool> {
        let start = Instant::now();
        wait::until_some("the gate is asked", || {
            let status = self.status()?;
            let is_in_vain = status.breaker.is_some() || start.elapsed() > patience;
            Ok((holds(&status) || is_in_vain).then(|| holds(&status)))
        })
    }

    fn status(&mut self) -> Result<Status> {
        wait::until_some("the gate is attached", || {
            self.gate.daemon.check_running()?;
            Ok(self.gate.status().ok())
        })
    }

    /// With the clients paused, nothing may hang, hold or wait.
    fn quiet_point(&mut self) -> Result<Paused> {
        let paused = self.traffic.pause().with_context(|| {
            let sockets = self.lab.network.client.run("ss --tcp --numeric --options --info");
            format!("the clients' sockets are:\n{}", sockets.unwrap_or_default())
        })?;
        wait::until("nobody holds or waits", || {
            self.status().map(|status| status.holders + status.waiters == 0)
        })
        .with_context(|| format!("the status is now {:?}", self.gate.status()))?;
        wait::until("every weight is back", || Ok(self.lab.lowered_tasks()?.is_empty()))?;
        self.footprints.push(self.gate.footprint()?);
        self.report.quiet_points += 1;
        Ok(paused)
    }

    /// Ends the daemon, and takes over its counts.
    fn retire_daemon(&mut self, signal: Signal) -> Result<()> {
        let (status, objects) = (self.status()?, self.gate.footprint()?.objects);
        let end = self.gate.daemon.end(signal)?;
        ensure!(end.success() || signal == Signal::SIGKILL, "the daemon stopped badly: {end}");
        self.report.parked_requests += status.parked_requests;
        self.report.parked_connections += status.parked_connections;
        self.report.shed += status.shed;
        self.report.fail_open += status.fail_open;
        self.remains.extend(objects);
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        let paused = self.quiet_point()?;
        self.traffic.stay_paused(paused);
        self.report.aging = Aging::of(&self.footprints);
        self.retire_daemon(Signal::SIGTERM)?;
        self.audit()?;
        for object in &self.remains {
            wait::until(&format!("a dead daemon's {object:?} is gone"), || Ok(!object.exists()?))?;
        }
        self.report.aging.check()?;
        let Report { parked_requests, shed, .. } = self.report;
        ensure!(self.report.faults_with_yielders > 0, "nothing yielded");
        ensure!(
            parked_requests >= MIN_PARKED_REQUESTS * self.rounds && shed >= MIN_SHED * self.rounds,
            "too few were parked ({parked_requests}) or shed ({shed}) to prove anything"
        );
        Ok(())
    }

    fn audit(&self) -> Result<()> {
        let mut auditor = self.lab.connect()?;
        let (rows, wrong) =
            (auditor.query(transfer::ENTRIES)?, auditor.query(transfer::WRONG_BALANCES)?);
        let mut books = self.traffic.shared.books();
        let discrepancies = books.ledger.audit(&rows);
        books.violations.extend(discrepancies.iter().map(|it| format!("in the ledger: {it:?}")));
        books
            .violations
            .extend(wrong.iter().map(|id| format!("account {id} differs from the ledger")));
        Ok(())
    }

    fn update_report(&mut self) {
        let (report, books) = (&mut self.report, self.traffic.shared.books());
        report.elapsed = self.start.elapsed();
        report.acknowledged = books.ledger.acknowledged();
        report.unacknowledged = books.ledger.sent() - report.acknowledged;
        (report.logins, report.refused) = (books.logins, books.refused);
        report.statements_refused = books.statements_refused;
        report.logins_cut_short = books.logins_cut_short;
        report.ended_by_restart = books.ended_by_restart;
        report.violations.clone_from(&books.violations);
    }
}
