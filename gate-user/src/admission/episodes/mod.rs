//! Spells of overload: when each began and ended, who caused it, and what the gate did.

mod blame;
mod crowding;
mod forecast;
mod name;
pub mod pileup;
mod tally;
#[cfg(test)]
mod tests;
mod unhelped;

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use self::{blame::Evidence, crowding::Usual, pileup::Pileup};
pub use self::{
    blame::{Measure, Rise, Suspect, shorten},
    crowding::Crowding,
    forecast::{Forecast, Prospect},
    tally::{Kind, Sightings, Tally, Usage},
    unhelped::{Levers, Unhelped},
};
use crate::{activity::Target, admission::headroom::Occupancy};

/// The CPUs are saturated with this many tasks waiting for each. One long statement beside
/// ordinary traffic stays well under it.
const SATURATED_QUEUE: f64 = 1.5;

/// A database that queues for the CPUs while it has less of them than this is losing them to others.
const OWN_SHARE: f64 = 0.6;

/// In seconds. Anything shorter is a burst, and would crowd real episodes out of the history.
const BEGINS_AFTER: f64 = 1.5;
/// In seconds. Retries come in waves, which belong to one episode.
const ENDS_AFTER: f64 = 4.5;

/// How many seconds of calm the past reaches back, roughly.
const MEMORY: f64 = 600.0;
/// With fewer seconds of calm than this, there is no past to compare with.
const MIN_PAST: f64 = 1.5;

/// Means over some span.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DiskUse {
    /// The statements that waited for the disk, and how many it takes to keep that busy.
    pub queue: f64,
    pub depth: f64,
    /// The part of the time in which it was full, and fuller than the CPUs.
    pub bottleneck: f64,
}

impl DiskUse {
    pub fn is_bottleneck(&self) -> bool {
        self.bottleneck > 0.5
    }
}

/// About one second of a gate's life.
#[derive(Clone, Debug, Default)]
pub struct Moment {
    pub cpus: f64,
    /// Of those CPUs, from 0 to 1.
    pub cpu_usage: f64,
    pub stretch: f64,
    pub disk: DiskUse,
    pub levers: Levers,
    /// New connections are being shed, or would be if the gate were enforcing.
    pub storm: bool,
    /// Of the server's connections, if their limit is known.
    pub occupancy: Option<Occupancy>,
    /// New connections reached the server when it had none left.
    pub found_none: bool,
    pub pileup: Option<Pileup>,
    pub actions: Actions,
    pub tally: Tally,
}

impl Moment {
    /// Tasks that wait, for each CPU, or for each that the disk can serve.
    fn queue(&self) -> f64 {
        let for_disk =
            if self.disk.is_bottleneck() { self.disk.queue / self.disk.depth - 1.0 } else { 0.0 };
        for_disk.max(self.cpu_usage * (self.stretch - 1.0))
    }

    fn is_overloaded(&self) -> bool {
        self.queue() >= SATURATED_QUEUE || self.levers.shedding || self.storm || self.is_crowded()
    }

    /// The server's connections have run out, and not just because its CPUs have.
    fn is_crowded(&self) -> bool {
        let cpus_keep_up = self.queue() < SATURATED_QUEUE && !self.levers.shedding && !self.storm;
        cpus_keep_up && (self.found_none || self.levers.keeping_headroom)
    }
}

/// What the gate did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Actions {
    pub shed_connections: u64,
    pub refused_statements: u64,
    /// Connections and requests.
    pub parked: u64,
    /// The most statements that yielded at once.
    pub yielding: u64,
}

impl AddAssign for Actions {
    fn add_assign(&mut self, later: Self) {
        self.shed_connections += later.shed_connections;
        self.refused_statements += later.refused_statements;
        self.parked += later.parked;
        self.yielding = self.yielding.max(later.yielding);
    }
}

/// What ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Cpus,
    /// The CPUs, of which other programs took much.
    SharedCpus,
    /// The gate's own slots, while the CPUs had room.
    Slots,
    /// The server's `max_connections`.
    Connections,
    Disk,
}

impl Resource {
    fn of(cpu_usage: f64, queue: f64) -> Self {
        if cpu_usage >= OWN_SHARE {
            Self::Cpus
        } else if queue >= SATURATED_QUEUE {
            Self::SharedCpus
        } else {
            Self::Slots
        }
    }
}

/// Its figures are means over its overloaded seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Episode {
    pub seconds: f64,
    pub ongoing: bool,
    pub resource: Resource,
    pub cpus: f64,
    pub cpu_usage: f64,
    pub stretch: f64,
    pub connections_per_second: Rise,
    /// If the server's connections are what ran out.
    pub connections: Option<Crowding>,
    /// If the disk is what ran out, as of the last second in which it did.
    pub disk: Option<DiskUse>,
    /// The largest that there was.
    pub pileup: Option<Pileup>,
    /// The likeliest cause first.
    pub suspects: Vec<Suspect>,
    pub actions: Actions,
    /// As of its last overloaded second.
    pub levers: Levers,
}

/// Overloaded seconds that are close together.
#[derive(Default)]
struct Spell {
    /// From its first overloaded second to its last.
    seconds: f64,
    /// Since its last.
    calm: f64,
    tally: Tally,
    /// Each of these three is summed over the tally's seconds.
    cpu_usage: f64,
    stretch: f64,
    queue: f64,
    actions: Actions,
    cpus: f64,
    levers: Levers,
    unhelped: Option<Unhelped>,
    /// The seconds in which the server's connections ran out, and their use in the last of those.
    crowded: f64,
    occupancy: Option<Occupancy>,
    /// The same for the disk.
    disk_bound: f64,
    disk: DiskUse,
    pileup: Option<Pileup>,
}

impl Spell {
    fn add(&mut self, moment: &Moment) {
        let seconds = moment.tally.seconds();
        self.seconds += std::mem::take(&mut self.calm) + seconds;
        self.tally.add(&moment.tally);
        self.cpu_usage += moment.cpu_usage * seconds;
        self.stretch += moment.stretch * seconds;
        self.queue += moment.queue() * seconds;
        self.actions += moment.actions;
        (self.cpus, self.levers) = (moment.cpus, moment.levers);
        let mut resource = Resource::of(moment.cpu_usage, moment.queue());
        if moment.disk.is_bottleneck() {
            (self.disk_bound, self.disk, resource) =
                (self.disk_bound + seconds, moment.disk, Resource::Disk);
        }
        self.unhelped = Unhelped::judge(resource, moment.queue(), moment.levers);
        let size = |pileup: &Option<Pileup>| pileup.as_ref().map(|it| it.waiting);
        if size(&moment.pileup) >= size(&self.pileup) {
            self.pileup.clone_from(&moment.pileup);
        }
        if moment.is_crowded() {
            self.crowded += seconds;
            self.occupancy.clone_from(&moment.occupancy);
            self.unhelped = moment.found_none.then_some(Unhelped::ConnectionsUsedUp);
        }
    }

    fn is_episode(&self) -> bool {
        self.tally.seconds() >= BEGINS_AFTER
    }
}

#[derive(Default)]
pub struct Episodes {
    /// Calm seconds only, so that an overload never becomes what is usual.
    past: Tally,
    /// The latest calm second. It is dropped if overload follows, whose onset it may hold.
    latest: Option<Moment>,
    usual: Usual,
    spell: Option<Spell>,
    /// The overloaded seconds of episodes that were only observed, and the storms among them.
    observed: [Tally; 2],
}

impl Episodes {
    /// Returns an episode that has just ended.
    pub fn record(&mut self, moment: &Moment) -> Option<Episode> {
        let seconds = moment.tally.seconds();
        if moment.is_overloaded() {
            self.latest = None;
            let spell = self.spell.get_or_insert_default();
            let had_begun = spell.is_episode();
            spell.add(moment);
            if moment.levers.observing && spell.is_episode() {
                let unrecorded = if had_begun { &moment.tally } else { &spell.tally };
                let kinds = self.observed.iter_mut().take(1 + usize::from(moment.storm));
                kinds.for_each(|tally| tally.add(unrecorded));
            }
            return None;
        }
        if let Some(spell) = self.spell.as_mut().filter(|spell| spell.is_episode()) {
            spell.calm += seconds;
            spell.actions += moment.actions;
            return if spell.calm >= ENDS_AFTER { self.end() } else { None };
        }
        self.spell = None;
        if let Some(calm) = self.latest.replace(moment.clone()) {
            let fade = (-calm.tally.seconds() / MEMORY).exp();
            self.past.fade(fade);
            self.past.add(&calm.tally);
            self.usual.add(&calm.occupancy.unwrap_or_default(), calm.tally.seconds(), fade);
        }
        None
    }

    /// Ends the present episode, if there is one.
    pub fn end(&mut self) -> Option<Episode> {
        let episode = self.present().map(|episode| Episode { ongoing: false, ..episode });
        self.spell = None;
        episode
    }

    pub fn present(&self) -> Option<Episode> {
        let spell = self.spell.as_ref().filter(|spell| spell.is_episode())?;
        let past = Some(&self.past).filter(|past| past.seconds() >= MIN_PAST);
        let disk = Some(spell.disk).filter(|_| 2.0 * spell.disk_bound > spell.tally.seconds());
        let share = if disk.is_some() { Measure::DiskShare } else { Measure::CpuShare };
        let evidence = Evidence { during: &spell.tally, past, cpus: spell.cpus, share };
        let [cpu_usage, stretch, queue] =
            [spell.cpu_usage, spell.stretch, spell.queue].map(|sum| sum / spell.tally.seconds());
        let crowded =
            spell.occupancy.as_ref().filter(|_| 2.0 * spell.crowded > spell.tally.seconds());
        Some(Episode {
            seconds: spell.seconds,
            ongoing: true,
            resource: match (crowded, disk) {
                (Some(_), _) => Resource::Connections,
                (_, Some(_)) => Resource::Disk,
                _ => Resource::of(cpu_usage, queue),
            },
            disk,
            cpus: spell.cpus,
            cpu_usage,
            stretch,
            connections_per_second: evidence.connections(),
            connections: crowded.map(|it| Crowding { limit: it.limit, in_use: it.in_use }),
            suspects: crowded
                .map_or_else(|| evidence.suspects(), |it| self.usual.suspects(it, past.is_some())),
            pileup: spell.pileup.clone(),
            actions: spell.actions,
            levers: spell.levers,
        })
    }

    /// Whether the last second was an overloaded one of an episode.
    pub fn is_saturated(&self) -> bool {
        self.spell.as_ref().is_some_and(|spell| spell.is_episode() && spell.calm == 0.0)
    }

    pub fn unhelped(&self) -> Option<Unhelped> {
        self.spell.as_ref().filter(|_| self.is_saturated())?.unhelped
    }

    /// None until an episode has been only observed.
    pub fn forecast(&self) -> Option<Forecast> {
        let [overloads, storms] = &self.observed;
        (overloads.seconds() > 0.0).then(|| Forecast::new(overloads, storms))
    }

    /// A shape's statement, if it has been seen at all.
    pub fn text(&self, key: &Target) -> Option<&str> {
        self.spell.as_ref().and_then(|spell| spell.tally.text(key)).or(self.past.text(key))
    }
}
