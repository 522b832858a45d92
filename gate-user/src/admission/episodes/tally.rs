//! Who used what, over some span of time.

use std::{
    collections::HashMap,
    net::IpAddr,
    ops::{AddAssign, Mul},
    sync::Arc,
};

use gate_common::shape::ShapeId;
use serde::{Deserialize, Serialize};

use crate::activity::{Activity, Client, State, Target};

/// An application can make endless shapes and names. Beyond this many, the lighter half goes.
const MAX_KEYS: usize = 4096;

/// About what a login costs, in seconds of CPU. It only decides who is forgotten first.
const CONNECTION_WEIGHT: f64 = 0.002;

/// Totals over a span. Divided by its seconds, the first five are CPUs and statements at once, and
/// the rest are rates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu: f64,
    pub running: f64,
    pub yielding: f64,
    pub waiting: f64,
    /// Those of the waiting that wait for the disk.
    pub reading: f64,
    /// New ones that were offered.
    pub connections: f64,
    /// Statements and connections.
    pub refused: f64,
}

impl Usage {
    pub fn weight(&self) -> f64 {
        self.cpu + CONNECTION_WEIGHT * self.connections
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.cpu += other.cpu;
        self.running += other.running;
        self.yielding += other.yielding;
        self.waiting += other.waiting;
        self.reading += other.reading;
        self.connections += other.connections;
        self.refused += other.refused;
    }
}

impl Mul<f64> for Usage {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self {
            cpu: self.cpu * factor,
            running: self.running * factor,
            yielding: self.yielding * factor,
            waiting: self.waiting * factor,
            reading: self.reading * factor,
            connections: self.connections * factor,
            refused: self.refused * factor,
        }
    }
}

/// What was seen of each client's each shape, tick by tick.
#[derive(Clone, Debug, Default)]
pub struct Sightings {
    ticks: u32,
    lacks_applications: bool,
    /// Statements are counted once for each tick in which they were seen.
    pairs: HashMap<(Option<Arc<Client>>, Option<ShapeId>), Usage>,
    texts: HashMap<ShapeId, Arc<str>>,
}

impl Sightings {
    pub fn record(&mut self, activity: &Activity) {
        self.ticks += 1;
        self.lacks_applications |= activity.lacks_applications;
        for sample in &activity.samples {
            let key = (Some(sample.client.clone()), Some(sample.shape.id));
            let usage = self.pairs.entry(key).or_default();
            usage.cpu += sample.cpu.as_secs_f64();
            match sample.state {
                State::Running => usage.running += 1.0,
                State::Yielding => usage.yielding += 1.0,
                State::Reading | State::Waiting => usage.waiting += 1.0,
                State::Done => {}
            }
            usage.reading += f64::from(sample.state == State::Reading);
            self.texts.entry(sample.shape.id).or_insert_with(|| sample.shape.text.clone());
        }
        for refusals in &activity.refusals {
            let key = (refusals.client.clone(), refusals.shape.as_ref().map(|shape| shape.id));
            self.pairs.entry(key).or_default().refused += refusals.count as f64;
            self.texts.extend(refusals.shape.iter().map(|shape| (shape.id, shape.text.clone())));
        }
    }

    /// Of the statements that `only` matches, or of all. The sightings took so many seconds.
    pub fn tally(&self, seconds: f64, only: Option<&Target>) -> Tally {
        let mut tally = Tally { seconds, ..Tally::default() };
        let tick = seconds / f64::from(self.ticks.max(1));
        for ((client, shape), &seen) in &self.pairs {
            let mut keys = Vec::from_iter(shape.map(Target::Shape));
            if let Some(client) = client {
                keys.extend((!client.user.is_empty()).then(|| Target::User(client.user.clone())));
                let application = Target::Application(client.application.clone());
                keys.extend((!self.lacks_applications).then_some(application));
                keys.extend(client.address.map(address_key));
            }
            if only.is_none_or(|only| keys.iter().any(|key| covers(only, key))) {
                let usage = Usage { cpu: seen.cpu, refused: seen.refused, ..seen * tick };
                tally.total += usage;
                keys.into_iter().for_each(|key| *tally.keys.entry(key).or_default() += usage);
            }
        }
        tally.texts.clone_from(&self.texts);
        tally
    }
}

fn address_key(address: IpAddr) -> Target {
    Target::Address(address.to_canonical().into())
}

fn covers(target: &Target, key: &Target) -> bool {
    match (target, key) {
        (Target::Address(network), Target::Address(address)) => network.contains(address),
        _ => target == key,
    }
}

/// Each statement counts four times: for its shape, user, application and address.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    seconds: f64,
    total: Usage,
    keys: HashMap<Target, Usage>,
    texts: HashMap<ShapeId, Arc<str>>,
}

impl Tally {
    /// What is known of an address apart from its statements.
    pub fn add_address(&mut self, address: IpAddr, usage: Usage) {
        self.total += usage;
        *self.keys.entry(address_key(address)).or_default() += usage;
    }

    /// Appends a later span.
    pub fn add(&mut self, later: &Self) {
        self.seconds += later.seconds;
        self.total += later.total;
        for (key, &usage) in &later.keys {
            *self.keys.entry(key.clone()).or_default() += usage;
            if let Target::Shape(id) = key {
                self.texts.extend(later.texts.get(id).map(|text| (*id, text.clone())));
            }
        }
        if self.keys.len() > MAX_KEYS {
            let mut keys = Vec::from_iter(self.keys.drain());
            keys.sort_unstable_by(|(_, a), (_, b)| b.weight().total_cmp(&a.weight()));
            self.keys.extend(keys.into_iter().take(MAX_KEYS / 2));
            self.texts.retain(|&id, _| self.keys.contains_key(&Target::Shape(id)));
        }
    }

    /// Makes all that is in it count for less against what is added next. Rates stay as they are.
    pub fn fade(&mut self, factor: f64) {
        self.seconds *= factor;
        let all = self.keys.values_mut().chain([&mut self.total]);
        all.for_each(|usage| *usage = *usage * factor);
    }

    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    pub fn total(&self) -> Usage {
        self.total
    }

    pub fn total_rate(&self) -> Usage {
        self.per_second(self.total)
    }

    pub fn rate(&self, key: &Target) -> Usage {
        self.per_second(self.keys.get(key).copied().unwrap_or_default())
    }

    pub fn rates(&self, kind: Kind) -> impl Iterator<Item = (&Target, Usage)> {
        let keys = self.keys.iter().filter(move |(key, _)| Kind::of(key) == kind);
        keys.map(|(key, &usage)| (key, self.per_second(usage)))
    }

    /// The heaviest first, and equals in the order of their names.
    pub fn ranked(&self, kind: Kind) -> Vec<(&Target, Usage)> {
        let mut rates = Vec::from_iter(self.rates(kind));
        rates.sort_by(|a, b| b.1.weight().total_cmp(&a.1.weight()).then(a.0.cmp(b.0)));
        rates
    }

    /// A shape's statement.
    pub fn text(&self, key: &Target) -> Option<&str> {
        let Target::Shape(id) = key else { return None };
        self.texts.get(id).map(|text| &**text)
    }

    fn per_second(&self, usage: Usage) -> Usage {
        if self.seconds > 0.0 { usage * self.seconds.recip() } else { Usage::default() }
    }
}

/// From the narrowest to the widest, as a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Shape,
    Application,
    User,
    Address,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Shape, Self::Application, Self::User, Self::Address];

    pub fn of(key: &Target) -> Self {
        match key {
            Target::Shape(_) => Self::Shape,
            Target::Application(_) => Self::Application,
            Target::User(_) => Self::User,
            Target::Address(_) => Self::Address,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Shape => "shape",
            Self::Application => "application",
            Self::User => "user",
            Self::Address => "address",
        }
    }
}
