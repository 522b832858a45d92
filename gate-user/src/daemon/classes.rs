//! A gate's classes, under the numbers by which the kernel side knows them.

use std::{collections::VecDeque, path::Path};

use gate_common::origin::{CLASSES, ClassId, Match, Treatment};
use ipnet::Ipv6Net;

use crate::{
    admission::{Mode, Priority, Wait},
    config::{DEFAULT_CLASS, GateConfig, Refuse},
};

#[derive(Clone, Copy, Debug)]
pub struct Class<'c> {
    pub id: ClassId,
    pub name: &'c str,
    pub priority: Priority,
    pub wait: Wait,
    pub elastic: bool,
}

impl Class<'_> {
    pub fn treatment(&self) -> Treatment {
        match self.wait {
            Wait::Bypass => Treatment::Bypass,
            Wait::Patient => Treatment::Patient,
            _ => Treatment::Usual,
        }
    }
}

/// A config, and the ids of its classes in their order.
#[derive(Clone, Debug)]
pub struct Classes {
    pub config: GateConfig,
    ids: Vec<ClassId>,
    /// The ids that no class has, the longest unused first.
    spare: VecDeque<ClassId>,
}

impl Classes {
    pub fn new(config: GateConfig) -> Self {
        let mut spare: VecDeque<_> = (1..CLASSES as u8).map(ClassId).collect();
        Self { ids: spare.drain(..config.classes.len()).collect(), spare, config }
    }

    /// Open connections carry their class's id, so a class keeps it for as long as it keeps its name.
    pub fn succeeded_by(&self, config: GateConfig) -> Self {
        let kept = |name: &str| self.iter().find(|class| class.name == name).map(|class| class.id);
        let kept: Vec<_> = config.classes.iter().map(|class| kept(class.name())).collect();
        let mut spare = self.spare.clone();
        spare.extend(self.ids.iter().filter(|&&id| !kept.contains(&Some(id))));
        let ids = kept
            .into_iter()
            .map(|id| id.or_else(|| spare.pop_front()).expect("the config has been checked"))
            .collect();
        Self { config, ids, spare }
    }

    /// In the order of the config, and the default last.
    pub fn iter(&self) -> impl Iterator<Item = Class<'_>> {
        let configured = self.config.classes.iter().zip(&self.ids).map(|(class, &id)| Class {
            id,
            name: class.name(),
            priority: class.priority,
            wait: class.wait,
            elastic: class.elastic,
        });
        configured.chain([Self::default_class()])
    }

    pub fn get(&self, id: ClassId) -> Class<'_> {
        self.iter().find(|class| class.id == id).unwrap_or(Self::default_class())
    }

    pub fn may_refuse_statements(&self) -> bool {
        self.iter().any(|class| self.refuses_statements(class.id))
    }

    pub fn refuses_statements(&self, id: ClassId) -> bool {
        let class = self.ids.iter().position(|&it| it == id).map(|at| &self.config.classes[at]);
        let refuse = class.map_or(self.config.refuse(), |class| self.config.refuse_in(class));
        refuse == Refuse::Statements && self.config.policy().mode == Mode::Enforce
    }

    fn default_class() -> Class<'static> {
        Class {
            id: ClassId::default(),
            name: DEFAULT_CLASS,
            priority: Priority::default(),
            wait: Wait::Bounded,
            elastic: false,
        }
    }

    pub fn networks(&self) -> Vec<(Ipv6Net, Match)> {
        let classes = self.config.classes.iter().zip(self.matches());
        classes
            .flat_map(|(class, found)| class.networks().map(move |network| (network, found)))
            .collect()
    }

    pub fn cgroups(&self) -> impl Iterator<Item = (&Path, Match)> {
        let classes = self.config.classes.iter().zip(self.matches());
        classes.flat_map(|(class, found)| class.cgroups().map(move |path| (path, found)))
    }

    /// [`Match::NONE`] for the default class, and for an id that no class has.
    pub fn place_of(&self, id: ClassId) -> Match {
        self.matches().find(|found| found.class() == id).unwrap_or(Match::NONE)
    }

    fn matches(&self) -> impl Iterator<Item = Match> {
        self.ids.iter().enumerate().map(|(position, &id)| Match::new(position, id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(names: &[&str]) -> GateConfig {
        let classes: String =
            names.iter().map(|name| format!("[[class]]\nname = '{name}'\n")).collect();
        toml::from_str(&format!("name = 'a'\nport = 1\n{classes}")).unwrap()
    }

    #[test]
    fn a_class_keeps_its_id_and_a_removed_ones_is_not_given_out_soon() {
        let classes = Classes::new(config(&["a", "b"])).succeeded_by(config(&["c", "b"]));
        assert_eq!(classes.ids, [ClassId(3), ClassId(2)]);
        assert_eq!(classes.get(ClassId(1)).name, DEFAULT_CLASS);
    }
}
