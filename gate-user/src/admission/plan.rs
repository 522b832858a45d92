//! What goes into a tick, and what comes out.

use std::time::Duration;

use gate_common::{
    origin::ClientId,
    slots::{Lane, Slots},
    table::{Pacing, Stance},
};

use super::{Arrivals, Contenders, Handshakes, Harm, Load, Replays, State, Weights};

/// What happened during one tick.
#[derive(Clone, Debug)]
pub struct Observation {
    pub load: Load,
    /// The load on the disk, while that and not the CPUs holds new connections up.
    pub disk: Option<Load>,
    pub contenders: Contenders,
    pub arrivals: Arrivals,
    pub handshakes: Handshakes,
    pub replays: Replays,
    pub lanes: [Slotted; Lane::COUNT],
    /// Statements that clients sent, and backends that now sleep in the middle of one.
    pub statements: u64,
    pub blocked: u32,
    /// The share of the CPUs that elastic work may have.
    pub elastic_share: f64,
    /// A cancel can reach a parked request. Where none can, none is parked.
    pub cancels_work: bool,
    /// The clients that must never be rejected unseen. None if that may be so of any.
    pub spared: Option<Vec<ClientId>>,
    /// How long the database has left every new connection unanswered.
    pub silence: Duration,
    /// How long ago it last began to talk to a new connection.
    pub since_greeting: Duration,
}

/// How one lane's slots were used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slotted {
    /// At the tick's end.
    pub holders: u32,
    /// Holds that ended because their work was done, and their time in all.
    pub finished: u64,
    pub held: Duration,
    pub lapses: u64,
}

/// What is to be done until the next tick.
#[derive(Clone, Debug)]
pub struct Plan {
    pub state: State,
    pub stance: Stance,
    pub limit: u32,
    /// How many may take a slot in each lane without asking the daemon.
    pub widths: [u32; Lane::COUNT],
    pub pacing: Pacing,
    pub weights: Weights,
    /// Whose SYNs the kernel side rejects, each with the chance.
    pub rejects: Vec<(ClientId, f64)>,
    /// Why nothing is parked, if that is so.
    pub breaker: Option<Harm>,
    pub database_silent: bool,
    /// The signal, on the CPUs that the database is able to use.
    pub load: Load,
    /// CoDel's count, and its time between drops.
    pub drop_pace: (u32, Duration),
}

impl Plan {
    /// It lets everything in.
    pub fn open(cpus: f64) -> Self {
        Self {
            state: State::Calm,
            stance: Stance::Observing,
            limit: 0,
            widths: [Slots::OPEN; _],
            pacing: Pacing::Off,
            weights: Weights::default(),
            rejects: Vec::new(),
            breaker: None,
            database_silent: false,
            load: Load::idle(cpus),
            drop_pace: Default::default(),
        }
    }

    pub fn is_enforcing(&self) -> bool {
        matches!(self.stance, Stance::Enforcing | Stance::Shedding)
    }
}
