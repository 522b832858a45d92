//! How one config of a gate differs from another.

use serde::Serialize;

use super::GateConfig;

/// Both values are written as `dbweir set` takes them.
pub struct Change {
    pub key: &'static str,
    pub old: String,
    pub new: String,
}

impl GateConfig {
    /// The tunables that differ.
    pub fn changes_to(&self, next: &Self) -> impl Iterator<Item = Change> + use<> {
        let pairs = self.tunables().into_iter().zip(next.tunables());
        pairs.filter_map(|((key, old), (_, new))| (old != new).then_some(Change { key, old, new }))
    }

    /// All that differs, a line each.
    pub fn describe_changes_to(&self, next: &Self) -> Vec<String> {
        let tunables = self.changes_to(next);
        let mut lines = Vec::from_iter(
            tunables.map(|Change { key, old, new }| format!("{key} is now {new} (was {old})")),
        );
        for (key, differs) in [
            ("name", self.name() != next.name()),
            ("protocol", self.protocol() != next.protocol()),
            ("the certificate", self.certificate() != next.certificate()),
            ("option_file", self.option_file() != next.option_file()),
            ("the order of the classes", !self.shared_classes(next).eq(next.shared_classes(self))),
        ] {
            lines.extend(differs.then(|| format!("{key} has changed")));
        }
        for class in &next.classes {
            let fate = match self.class(class.name()) {
                Some(old) if old == class => continue,
                Some(_) => "changed",
                None => "added",
            };
            lines.push(format!("class \"{}\" {fate}", class.name()));
        }
        let removed = self.classes.iter().filter(|class| next.class(class.name()).is_none());
        lines.extend(removed.map(|class| format!("class \"{}\" removed", class.name())));
        lines.iter().map(|line| format!("{}: {line}", next.name())).collect()
    }

    fn shared_classes(&self, other: &Self) -> impl Iterator<Item = &str> {
        self.classes.iter().map(|class| class.name()).filter(|name| other.class(name).is_some())
    }

    fn tunables(&self) -> Vec<(&'static str, String)> {
        let policy = self.policy();
        let or_auto = |number: Option<u32>| number.map_or("auto".into(), |it| it.to_string());
        vec![
            ("mode", word(policy.mode)),
            ("refuse", word(self.refuse())),
            ("limit", or_auto(policy.limit.fixed())),
            ("max_connections", or_auto(self.max_connections())),
            ("target", humantime::format_duration(policy.target).to_string()),
            ("drop_mode", word(policy.drop_mode)),
            ("grace_count", policy.grace_count.to_string()),
            ("newest_first", policy.newest_first.to_string()),
        ]
    }
}

/// The name of a variant, as the file spells it.
fn word(variant: impl Serialize) -> String {
    let value = toml::Value::try_from(variant).ok();
    value.and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}
