//! Stops all parking while parking itself does harm.

use std::{
    fmt,
    time::{Duration, Instant},
};

use gate_common::slots::Lane;

use super::Backoff;

/// The pause after replays have gone missing. It doubles if they do again soon after a retry.
const PAUSE: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(160));
const RELAPSE_WITHIN: Duration = Duration::from_secs(30);
/// On a lossy network a few replays go missing by chance. It takes this many within some ten
/// seconds, and this share of the last few ticks'.
const MIN_MISSES: f64 = 2.5;
const MIN_MISSED_SHARE: f64 = 0.2;
const SLOW_FADE: f64 = 0.99;
const QUICK_FADE: f64 = 0.7;

/// It is a flood when this many handshakes are begun for each that is completed.
const IN_VAIN: u64 = 4;
/// Per tick and CPU: more than this are too dear even if they are reset at once.
const MAX_RESET_HANDSHAKES: f64 = 500.0;
/// Ticks in a row that begin a flood, and that end it.
const FLOOD_BEGINS: u32 = 3;
const FLOOD_ENDS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    ReplaysMissing,
    /// A SYN that never completes costs the database nothing, and the kernel has cookies for it.
    /// In the gate it would take a real client's turn.
    SynFlood,
}

impl Harm {
    pub const ALL: [Self; 2] = [Self::ReplaysMissing, Self::SynFlood];

    pub fn label(self) -> &'static str {
        match self {
            Self::ReplaysMissing => "replays_missing",
            Self::SynFlood => "syn_flood",
        }
    }
}

impl fmt::Display for Harm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::ReplaysMissing => {
                "replays went missing; the firewall must accept the port's traffic on lo"
            }
            Self::SynFlood => "most handshakes never complete, as in a SYN flood",
        })
    }
}

/// Replays during one tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replays {
    pub sent: u64,
    pub missed: u64,
    /// The hooks were away, so the present waiters' replays will go unrecognised.
    pub hooks_moved: bool,
}

/// Handshakes during one tick, with the database or the refuser.
#[derive(Clone, Copy, Debug, Default)]
pub struct Handshakes {
    /// Their SYNs were answered. Those that a full backlog drops are not among them.
    pub begun: u64,
    pub completed: u64,
    /// By clients that had given up. They free their slots at once.
    pub reset: u64,
}

#[derive(Debug, Default)]
pub struct Breaker {
    misses: f64,
    fresh_misses: f64,
    fresh_sent: f64,
    forgiven_until: Option<Instant>,
    /// The next pause, and the end of the last.
    paused: Option<(Backoff, Instant)>,
    flooded: bool,
    /// Ticks in a row that have said otherwise.
    streak: u32,
}

impl Breaker {
    pub fn harm(&self, now: Instant) -> Option<Harm> {
        let is_paused = self.paused.is_some_and(|(_, until)| now < until);
        is_paused.then_some(Harm::ReplaysMissing).or(self.flooded.then_some(Harm::SynFlood))
    }

    /// While nobody is `waiting`, a flood does no harm, and the gate stays.
    pub fn watch_handshakes(&mut self, seen: Handshakes, waiting: bool, cpus: f64) {
        let unanswered = seen.begun > IN_VAIN * (seen.completed + seen.reset + 1);
        let too_many = seen.begun > IN_VAIN * seen.completed + (MAX_RESET_HANDSHAKES * cpus) as u64;
        let is_flood = unanswered || too_many;
        let (differs, needed) = if self.flooded {
            (!is_flood, FLOOD_ENDS)
        } else {
            (is_flood && waiting, FLOOD_BEGINS)
        };
        self.streak = if differs { self.streak + 1 } else { 0 };
        if self.streak >= needed {
            (self.flooded, self.streak) = (!self.flooded, 0);
        }
    }

    pub fn watch_replays(&mut self, seen: Replays, now: Instant) {
        // A flood pushes waiters' handshakes out of the map. That says nothing of the firewall.
        if seen.hooks_moved || self.flooded {
            self.forgiven_until = Some(now + Lane::Newcomers.longest_wait().duration());
        }
        if self.forgiven_until.is_some_and(|until| now < until) {
            (self.misses, self.fresh_misses) = (0.0, 0.0);
            return;
        }
        self.misses = SLOW_FADE * self.misses + seen.missed as f64;
        self.fresh_misses = QUICK_FADE * self.fresh_misses + seen.missed as f64;
        self.fresh_sent = QUICK_FADE * self.fresh_sent + seen.sent as f64;
        if seen.missed > 0
            && self.misses > MIN_MISSES
            && self.fresh_misses >= MIN_MISSED_SHARE * self.fresh_sent
        {
            let mut pause = match self.paused {
                Some((_, until)) if now < until => return,
                Some((pause, until)) if now < until + RELAPSE_WITHIN => pause,
                _ => PAUSE,
            };
            let until = now + pause.take();
            self.paused = Some((pause, until));
        }
    }
}
