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
    /// The gate at the last call, and when that was.
    before: GateSnapshot,
    last: Instant,
    health: Health,
    levers: Levers,
}

impl Recorder {
    pub fn new() -> Self {
        Self {
            episodes: Episodes::default(),
            started_at: None,
            recent: VecDeque::new(),
            before: GateSnapshot::default(),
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
        let before = std::mem::replace(&mut self.before, gate.clone());
        let grown = |count: fn(&GateSnapshot) -> u64| gate.grown_since(&before, count);
        let shed_connections = grown(|it| it.shed);
        let parked = grown(|it| it.parked_connections + it.parked_requests);
        let levers = Levers {
            observing: gate.mode == Mode::Observe,
            breaker_open: gate.breaker.is_some(),
            shedding: (gate.overloaded && shed_connections > 0) || inbox.shed_statements,
            keeping_headroom: grown(|it| it.connections.refused) > 0,
            parking: parked > 0 && gate.waiters > 0,
            throttling: grown(|it| it.statements.throttled) > 0,
            can_refuse_statements: gate.can_refuse_statements(),
            may_refuse_statements: config.refuse() == Refuse::Statements,
        };
        let yielding = gate.yielding as u64;
        let moment = Moment {
            cpus: gate.cpus,
            cpu_usage: inbox.cpu_usage(),
            stretch: inbox.stretch(),
            disk: inbox.disk(),
            levers,
            storm: grown(|it| it.at_risk) > 0,
            occupancy: gate.detail.occupancy.clone(),
            found_none: grown(|it| it.connections.found_none) > 0,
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
