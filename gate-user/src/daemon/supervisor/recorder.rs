//! Keeps a gate's last seconds for `top`, and feeds them to its [`Episodes`].

use std::{
    collections::VecDeque,
    time::{Duration, Instant, SystemTime},
};

use crate::{
    activity::Target,
    admission::{
        Mode,
        episodes::{Actions, Episode, Episodes, Kind, Levers, Moment, Sightings, Tally, Usage},
    },
    config::{GateConfig, Refuse},
    daemon::inbox::Inbox,
    explain,
    health::{Health, UsageRow},
    kernel::callers::Caller,
    snapshot::GateSnapshot,
};

/// Enough samples for steady shares, and few enough that a change shows at once.
pub const RECENT_SECONDS: usize = 3;

/// Of each kind, which fills a tall terminal.
const MAX_ROWS: usize = 32;

pub struct Recorder {
    episodes: Episodes,
    /// Of the present episode.
    started_at: Option<SystemTime>,
    /// The oldest first.
    recent: VecDeque<(Sightings, Tally)>,
    /// The gate's counts at the last call, and when that was.
    totals: Totals,
    last: Instant,
    health: Health,
    levers: Levers,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    shed: u64,
    parked: u64,
    at_risk: u64,
    throttled: u64,
    shed_for_headroom: u64,
    found_none: u64,
}

impl Recorder {
    pub fn new() -> Self {
        Self {
            episodes: Episodes::default(),
            started_at: None,
            recent: VecDeque::new(),
            totals: Totals::default(),
            last: Instant::now(),
            health: Health { stretch: 1.0, ..Health::default() },
            levers: Levers::default(),
        }
    }

    /// Takes about a second. Returns an episode that goes on or has just ended, and its start.
    pub fn record(
        &mut self,
        gate: &GateSnapshot,
        config: &GateConfig,
        inbox: Inbox,
        callers: Vec<Caller>,
    ) -> Option<(SystemTime, Episode)> {
        let seconds = std::mem::replace(&mut self.last, Instant::now()).elapsed().as_secs_f64();
        let mut tally = inbox.sightings.tally(seconds, None);
        let refused_statements = tally.total().refused as u64;
        for Caller { address, offered, shed } in callers {
            let (connections, refused) = (offered as f64, shed as f64);
            tally.add_address(address, Usage { connections, refused, ..Usage::default() });
        }
        let grown = self.advance(gate);
        let levers = Levers {
            observing: gate.mode == Mode::Observe,
            breaker_open: gate.breaker.is_some(),
            shedding: (gate.overloaded && grown.shed > 0) || inbox.shed_statements,
            keeping_headroom: grown.shed_for_headroom > 0,
            parking: grown.parked > 0 && gate.waiters > 0,
            throttling: grown.throttled > 0,
            can_refuse_statements: gate.can_refuse_statements(),
            may_refuse_statements: config.refuse() == Refuse::Statements,
        };
        let (shed_connections, parked, yielding) = (grown.shed, grown.parked, gate.yielding as u64);
        let moment = Moment {
            cpus: gate.cpus,
            cpu_usage: inbox.cpu_usage(),
            stretch: inbox.stretch(),
            disk: inbox.disk(),
            levers,
            storm: grown.at_risk > 0,
            occupancy: gate.detail.occupancy.clone(),
            found_none: grown.found_none > 0,
            pileup: gate.pileup.clone(),
            actions: Actions { shed_connections, refused_statements, parked, yielding },
            tally,
        };
        let episode = self.episodes.record(&moment).or_else(|| self.episodes.present());
        self.health = Health {
            saturated: self.episodes.is_saturated(),
            unhelped: self.episodes.unhelped(),
            episodes: self.health.episodes
                + u64::from(episode.is_some() && self.started_at.is_none()),
            cpu_usage: moment.cpu_usage,
            stretch: moment.stretch,
            disk: moment.disk,
            heaviest: Kind::ALL.map(|kind| (kind, heaviest(&moment, kind))).into(),
            observed: None,
        };
        self.levers = levers;
        if self.recent.len() == RECENT_SECONDS {
            self.recent.pop_front();
        }
        self.recent.push_back((inbox.sightings, moment.tally));

        let episode = episode?;
        let begun = || SystemTime::now() - Duration::from_secs_f64(episode.seconds);
        let started_at = self.started_at.take().unwrap_or_else(begun);
        self.started_at = episode.ongoing.then_some(started_at);
        Some((started_at, episode))
    }

    /// How far the counts have grown. They begin again when the gate does.
    fn advance(&mut self, gate: &GateSnapshot) -> Totals {
        let parked = gate.parked_connections + gate.parked_requests;
        let now = Totals {
            shed: gate.shed,
            parked,
            at_risk: gate.at_risk,
            throttled: gate.statements.throttled,
            shed_for_headroom: gate.connections.refused,
            found_none: gate.connections.found_none,
        };
        let before = std::mem::replace(&mut self.totals, now);
        Totals {
            shed: now.shed.saturating_sub(before.shed),
            parked: now.parked.saturating_sub(before.parked),
            at_risk: now.at_risk.saturating_sub(before.at_risk),
            throttled: now.throttled.saturating_sub(before.throttled),
            shed_for_headroom: now.shed_for_headroom.saturating_sub(before.shed_for_headroom),
            found_none: now.found_none.saturating_sub(before.found_none),
        }
    }

    /// Adds what only whole seconds can tell.
    pub fn complete(&self, gate: &mut GateSnapshot) {
        gate.health = Health { observed: self.episodes.forecast(), ..self.health.clone() };
        match self.health.unhelped {
            _ if !gate.attached => {}
            Some(reason) => {
                gate.summary = explain::unhelped(reason, &self.health, gate.yielding > 0)
            }
            None if self.levers.throttling && !self.levers.shedding => {
                gate.summary = explain::THROTTLING.into()
            }
            None if self.levers.keeping_headroom && !self.levers.shedding => {
                gate.summary = explain::KEEPING_HEADROOM.into()
            }
            None => {}
        }
    }

    /// Of the present episode.
    pub fn cause(&self) -> Option<Target> {
        Some(self.episodes.present()?.suspects.into_iter().next()?.who)
    }

    /// Of the last seconds, kind by kind.
    pub fn usage(&self) -> Vec<UsageRow> {
        let mut all = Tally::default();
        self.recent.iter().for_each(|(_, tally)| all.add(tally));
        let rows =
            Kind::ALL.into_iter().flat_map(|kind| all.ranked(kind).into_iter().take(MAX_ROWS));
        let row = |(who, usage): (&Target, _)| UsageRow {
            who: who.clone(),
            statement: all.text(who).map(String::from),
            usage,
        };
        rows.map(row).collect()
    }

    /// The statements of the last seconds that a target matches.
    pub fn matched_by(&self, target: &Target) -> Tally {
        let mut all = Tally::default();
        for (sightings, tally) in &self.recent {
            all.add(&sightings.tally(tally.seconds(), Some(target)));
        }
        all
    }

    /// A shape's statement, from any time since the daemon's start.
    pub fn text(&self, shape: &Target) -> Option<&str> {
        let recent = self.recent.iter().find_map(|(_, tally)| tally.text(shape));
        recent.or(self.episodes.text(shape))
    }
}

/// The greatest share of the CPUs that any one of a kind had.
fn heaviest(moment: &Moment, kind: Kind) -> f64 {
    let most = moment.tally.rates(kind).map(|(_, usage)| usage.cpu).fold(0.0, f64::max);
    if most > 0.0 { (most / moment.cpus).min(1.0) } else { 0.0 }
}
