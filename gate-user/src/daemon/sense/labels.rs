//! The class and the throttle that go with each user, database, address, application, tag and shape.

use std::collections::HashMap;

use anyhow::{Context, Result};
use gate_common::{
    origin::{ClassId, Match},
    shape::Hash,
    statements::{Label, NAME_LENGTH, StatementTable, THROTTLES, application_rule, shape_rule},
};

use crate::{
    activity::{Client, Target, Throttle},
    daemon::classes::Classes,
};

/// The kernel side finds a statement's application, tags and shape by itself, among the table's
/// rules. What a backend has from its login on, the daemon tells it.
#[derive(Default)]
pub struct Labels {
    users: HashMap<String, Match>,
    databases: HashMap<String, Match>,
    /// Each keeps its number for as long as it exists, since running statements carry that.
    pub throttles: Vec<(u8, Throttle)>,
    last_number: u8,
    /// Whether a class depends on anything that only comes after the login.
    pub has_login_classes: bool,
}

pub fn application_hash(name: &[u8]) -> Hash {
    let mut padded = [[0; 8]; NAME_LENGTH / 8];
    padded.as_flattened_mut().iter_mut().zip(name).for_each(|(to, from)| *to = *from);
    application_rule(&padded.map(u64::from_ne_bytes))
}

impl Labels {
    pub fn configure(
        &mut self,
        classes: &Classes,
        throttles: &[Throttle],
        table: &StatementTable,
    ) -> Result<()> {
        self.number(throttles);
        (self.users, self.databases) = Default::default();
        let mut rules: HashMap<Hash, Label> = HashMap::new();
        for (class, config) in classes.iter().zip(&classes.config.classes) {
            let class = classes.place_of(class.id);
            for name in config.users() {
                self.users.entry(name.into()).or_insert(class);
            }
            for name in config.databases() {
                self.databases.entry(name.into()).or_insert(class);
            }
            let applications = config.applications().map(|name| application_hash(name.as_bytes()));
            let tags = config.tags().map(|tag| Hash::of(tag.as_bytes()));
            for rule in applications.chain(tags).chain(config.shapes().map(shape_rule)) {
                rules.entry(rule).or_insert(Label { class, ..Label::NONE });
            }
        }
        self.has_login_classes = self.users.len() + self.databases.len() + rules.len() > 0;
        for (number, throttle) in &self.throttles {
            table.throttle(*number).limit.set(throttle.limit.into());
            let rule = match &throttle.target {
                Target::Shape(shape) => shape_rule(*shape),
                Target::Application(name) => application_hash(name.as_bytes()),
                Target::User(_) | Target::Address(_) => continue,
            };
            rules.entry(rule).or_insert(Label::NONE).throttle = *number;
        }
        for entry in table.rules.taken().filter(|it| !rules.contains_key(&Hash(it.id.get()))) {
            entry.value.set(Label::NONE.pack());
            entry.id.set(0);
        }
        let publish = |(rule, label): (Hash, Label)| {
            let place = table.rules.claim(rule.0).context("there is no room for a class's rule")?;
            table.rules.at(place).value.set(label.pack());
            Ok(())
        };
        rules.into_iter().map(publish).fold(Ok(()), Result::and)
    }

    /// Numbers go round, so a new throttle does not inherit the statements of one just lifted.
    fn number(&mut self, throttles: &[Throttle]) {
        let before = std::mem::take(&mut self.throttles);
        let kept = |it: &Throttle| before.iter().find(|(_, old)| old.target == it.target);
        let mut taken =
            Vec::from_iter(throttles.iter().filter_map(kept).map(|(number, _)| *number));
        for throttle in throttles.iter().take(THROTTLES / 2) {
            let number = kept(throttle).map_or_else(
                || loop {
                    self.last_number = self.last_number % (THROTTLES - 1) as u8 + 1;
                    if !taken.contains(&self.last_number) {
                        break self.last_number;
                    }
                },
                |(number, _)| *number,
            );
            taken.push(number);
            self.throttles.push((number, throttle.clone()));
        }
    }

    /// `class` is the client's by its address or cgroup. Of its throttles, the tightest holds.
    pub fn of_client(&self, client: &Client, class: ClassId, classes: &Classes) -> Label {
        let named = [self.users.get(&client.user), self.databases.get(&client.database)];
        let class = named.into_iter().flatten().copied().fold(classes.place_of(class), Match::min);
        let throttles = self.throttles.iter().filter(|(_, it)| {
            matches!(it.target, Target::User(_) | Target::Address(_))
                && it.target.matches(client, Default::default())
        });
        Label { class, throttle: throttles.min_by_key(|(_, it)| it.limit).map_or(0, |it| it.0) }
    }
}
