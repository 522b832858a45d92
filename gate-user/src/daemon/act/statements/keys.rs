//! Decides which clients and shapes have keys of their own, and reads the keys' counts.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use gate_common::{
    origin::ClassId,
    shape::{Hash, Kind, ShapeId},
    statements::{KEYS, Key, StatementTable, key_id},
    time::Nanos,
};

use crate::{
    activity::{Cause, Client, Refusals, Shape},
    admission::share::{KeyId, Limit, Usage},
    daemon::{classes::Classes, sense::sampler::Observed},
    kernel::table::Mark,
};

/// Beyond this the table's entries would crowd each other.
const MAX_KEYS: usize = KEYS / 2;
/// A shape gets a key once this many of its statements have been seen, or one has had that much CPU
/// time. So an application that makes endless new shapes fills no table, and counts as one key.
const MIN_SIGHTINGS: u32 = 3;
const MIN_CPU: Duration = Duration::from_millis(50);
/// Sightings are counted for this many ticks, and a key is kept for as many after its last use.
const MEMORY_TICKS: u32 = 20;

/// The login of a backend that the daemon has not seen yet.
const STRANGER: Hash = Hash(0);

#[derive(Default)]
pub struct Keys {
    listed: HashMap<KeyId, Listed>,
    sightings: HashMap<ShapeId, u32>,
    ticks: u32,
}

struct Listed {
    place: usize,
    /// None for a class's rest.
    owner: Option<Owner>,
    class: ClassId,
    /// None for a rest, and for a shape that has only been heard of.
    shape: Option<Shape>,
    is_rest: bool,
    is_catalog: bool,
    idle_ticks: u32,
    marks: [Mark; 4],
}

#[derive(Clone)]
struct Owner {
    client: Arc<Client>,
    login: Hash,
    application: Hash,
}

fn totals(key: &Key) -> [u64; 4] {
    [&key.offered, &key.refused, &key.finished, &key.cpu_nanos].map(|word| word.get())
}

impl Keys {
    /// The key that the kernel side counts this statement under.
    pub fn key_of(it: &Observed, table: &StatementTable) -> Option<KeyId> {
        let place = table.place_of_key(it.login, ClassId(it.sample.class), &it.request);
        Some(place.filter(|_| it.request.kind != Kind::Exempt)? as KeyId)
    }

    pub fn shape(&self, id: ShapeId) -> Option<Shape> {
        self.listed.values().filter_map(|it| it.shape.as_ref()).find(|it| it.id == id).cloned()
    }

    pub fn list(&mut self, observed: &[Observed], classes: &Classes, table: &StatementTable) {
        let is_first = self.listed.is_empty();
        self.ticks += 1;
        if self.ticks.is_multiple_of(MEMORY_TICKS) {
            self.sightings.clear();
        }
        for class in classes.iter() {
            self.enter(KEYS + class.id.index(), None, class.id, table).is_rest = true;
        }
        for it in observed.iter().filter(|it| it.is_new || is_first) {
            *self.sightings.entry(it.request.shape).or_default() += 1;
        }
        for it in observed.iter().filter(|it| it.request.kind != Kind::Exempt) {
            let (client, application) = (it.sample.client.clone(), it.request.application);
            let (owner, class) =
                (Owner { client, login: it.login, application }, ClassId(it.sample.class));
            let shape = Some(it.request.shape);
            let is_due = self.is_common(it.request.shape) || it.cpu_so_far >= MIN_CPU;
            self.claim(&owner, class, None, true, table);
            if let Some(listed) = self.claim(&owner, class, shape, is_due, table) {
                listed.shape = Some(it.sample.shape.clone());
                listed.is_catalog = it.request.kind == Kind::Catalog;
            }
        }
        self.hear_of_shapes(table);
    }

    /// A cheap statement is seldom seen running, and never while it is refused with its client's rest.
    fn hear_of_shapes(&mut self, table: &StatementTable) {
        let rests = self.listed.values().filter(|it| it.is_rest);
        let heard = Vec::from_iter(rests.filter_map(|rest| {
            Some((rest.owner.clone()?, rest.class, table.key_at(rest.place).take_last_shape()?))
        }));
        for (owner, class, shape) in heard {
            *self.sightings.entry(shape).or_default() += 1;
            self.claim(&owner, class, Some(shape), self.is_common(shape), table);
        }
    }

    fn is_common(&self, shape: ShapeId) -> bool {
        self.sightings.get(&shape).is_some_and(|&count| count >= MIN_SIGHTINGS)
    }

    /// Finds a key, or makes it if it is due and there is room.
    fn claim(
        &mut self,
        owner: &Owner,
        class: ClassId,
        shape: Option<ShapeId>,
        is_due: bool,
        table: &StatementTable,
    ) -> Option<&mut Listed> {
        let id = key_id(owner.login, owner.application, class, shape);
        let may_add = is_due && self.listed.len() < MAX_KEYS;
        let place = if may_add { table.keys.claim(id) } else { table.keys.place_of(id) }?;
        let listed = self.enter(place, Some(owner), class, table);
        listed.is_rest = shape.is_none();
        Some(listed)
    }

    fn enter(
        &mut self,
        place: usize,
        owner: Option<&Owner>,
        class: ClassId,
        table: &StatementTable,
    ) -> &mut Listed {
        let listed = self.listed.entry(place as KeyId).or_insert_with(|| Listed {
            place,
            owner: owner.cloned(),
            class,
            shape: None,
            is_rest: false,
            is_catalog: false,
            idle_ticks: 0,
            marks: totals(table.key_at(place)).map(Mark),
        });
        listed.idle_ticks = 0;
        listed
    }

    /// What has been counted since the last call.
    pub fn count(
        &mut self,
        classes: &Classes,
        table: &StatementTable,
        refusals: &mut Vec<Refusals>,
    ) -> Vec<Usage> {
        let usage = self.listed.iter_mut().filter_map(|(&key, listed)| {
            let totals = totals(table.key_at(listed.place));
            let [offered, refused, finished, cpu] =
                [0, 1, 2, 3].map(|at| listed.marks[at].advance(totals[at]));
            listed.idle_ticks = if offered > 0 { 0 } else { listed.idle_ticks + 1 };
            refusals.extend((refused > 0).then(|| Refusals {
                client: listed.owner.as_ref().map(|owner| owner.client.clone()),
                shape: listed.shape.clone(),
                class: listed.class.0,
                cause: Cause::Overload,
                cancelled: false,
                count: refused,
            }));
            let priority = classes.get(listed.class).priority;
            let is_refusable = classes.refuses_statements(listed.class);
            listed.owner.as_ref().is_none_or(|owner| owner.login != STRANGER).then_some(())?;
            let (is_catalog, cpu) = (listed.is_catalog, Duration::from_nanos(cpu));
            Some(Usage { key, priority, is_refusable, is_catalog, offered, refused, finished, cpu })
        });
        usage.collect()
    }

    /// Sets every key's limit, and forgets those that are out of use.
    pub fn limit(
        &mut self,
        limits: &HashMap<KeyId, Limit>,
        classes: &Classes,
        table: &StatementTable,
    ) {
        let mut limits = limits.clone();
        if treats_all_alike(classes) {
            self.extend_to_strangers(&mut limits, table);
        }
        let idle = self.listed.iter().filter(|(_, it)| it.idle_ticks > MEMORY_TICKS);
        let idle: HashSet<_> = idle.map(|(&key, _)| key).collect();
        for (id, listed) in &self.listed {
            let (key, limit) =
                (table.key_at(listed.place), limits.get(id).copied().unwrap_or_default());
            key.max_wait_nanos.set(Nanos::from(limit.max_wait).0);
            key.limit.set(limit.running.into());
        }
        self.forget(|key| idle.contains(&key), table);
    }

    /// Clients that time out come back on new connections, whose first statements would all pass.
    fn extend_to_strangers(&mut self, limits: &mut HashMap<KeyId, Limit>, table: &StatementTable) {
        let heavy = Vec::from_iter(limits.iter().filter_map(|(key, &limit)| {
            let listed = self.listed.get(key)?;
            Some((listed.owner.clone()?, listed.class, listed.shape.clone()?, limit))
        }));
        for (owner, class, shape, limit) in heavy {
            let stranger = Owner { login: STRANGER, ..owner };
            if let Some(listed) = self.claim(&stranger, class, Some(shape.id), true, table) {
                listed.shape = Some(shape);
                limits.insert(listed.place as KeyId, limit);
            }
        }
    }

    pub fn forget(&mut self, which: impl Fn(KeyId) -> bool, table: &StatementTable) {
        for (_, listed) in self.listed.extract_if(|&key, _| which(key)) {
            table.key_at(listed.place).limit.set(0);
            if listed.place < KEYS {
                table.keys.at(listed.place).id.set(0);
            }
        }
    }
}

/// Whether a client that is not known yet may be refused, whichever class it turns out to be in.
fn treats_all_alike(classes: &Classes) -> bool {
    let usual = classes.get(ClassId::default()).priority;
    classes.iter().all(|class| class.priority == usual && classes.refuses_statements(class.id))
}
