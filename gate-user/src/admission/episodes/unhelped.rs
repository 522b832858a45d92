//! Whether the gate is helping a saturated database, and if not, why.

use serde::{Deserialize, Serialize};

use super::Resource;

/// With this many tasks waiting for each CPU, whatever the gate holds back is not the trouble. It
/// lets up to 16 newcomers for each CPU in at once.
const HOPELESS_QUEUE: f64 = 20.0;

/// A throttle that has caught the culprit leaves fewer tasks than this waiting for each CPU.
const THROTTLED_QUEUE: f64 = 4.0;

/// What the gate may do, and what it is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Levers {
    pub observing: bool,
    pub breaker_open: bool,
    /// It is turning connections or statements away.
    pub shedding: bool,
    /// It is turning new connections away to keep the server's last few for other clients.
    #[serde(default)]
    pub keeping_headroom: bool,
    /// Connections or requests wait for a slot.
    pub parking: bool,
    /// One of the operator's throttles is refusing statements.
    pub throttling: bool,
    /// The server is one whose statements the gate can refuse.
    pub can_refuse_statements: bool,
    /// The gate's own `refuse` allows that.
    pub may_refuse_statements: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unhelped {
    OtherPrograms,
    Observing,
    BreakerOpen,
    CannotRefuseStatements,
    MayNotRefuseStatements,
    ExemptStatements,
    ConnectionsUsedUp,
}

impl Unhelped {
    pub const ALL: [Self; 7] = [
        Self::OtherPrograms,
        Self::Observing,
        Self::BreakerOpen,
        Self::CannotRefuseStatements,
        Self::MayNotRefuseStatements,
        Self::ExemptStatements,
        Self::ConnectionsUsedUp,
    ];

    /// For a database with `queue` tasks waiting for each CPU.
    pub(super) fn judge(resource: Resource, queue: f64, levers: Levers) -> Option<Self> {
        Some(match levers {
            _ if resource == Resource::SharedCpus && !levers.shedding => Self::OtherPrograms,
            Levers { observing: true, .. } => Self::Observing,
            _ if (levers.shedding || levers.parking) && queue < HOPELESS_QUEUE => return None,
            Levers { throttling: true, .. } if queue < THROTTLED_QUEUE => return None,
            Levers { breaker_open: true, .. } => Self::BreakerOpen,
            Levers { can_refuse_statements: false, .. } => Self::CannotRefuseStatements,
            Levers { may_refuse_statements: false, .. } => Self::MayNotRefuseStatements,
            _ => Self::ExemptStatements,
        })
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::OtherPrograms => "other_programs",
            Self::Observing => "observing",
            Self::BreakerOpen => "breaker_open",
            Self::CannotRefuseStatements => "cannot_refuse_statements",
            Self::MayNotRefuseStatements => "may_not_refuse_statements",
            Self::ExemptStatements => "exempt_statements",
            Self::ConnectionsUsedUp => "connections_used_up",
        }
    }
}
