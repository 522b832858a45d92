//! A gate's classes, under the numbers by which the kernel side knows them.

use std::path::Path;

use gate_common::origin::{ClassId, Match, Treatment};
use ipnet::Ipv6Net;

use crate::{
    admission::{Priority, Wait},
    config::{DEFAULT_CLASS, GateConfig},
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
        match (self.wait, self.elastic) {
            (Wait::Bypass, _) => Treatment::Bypass,
            (_, true) => Treatment::Elastic,
            _ => Treatment::Usual,
        }
    }
}

/// A config, and the ids of its classes in their order.
#[derive(Clone, Debug)]
pub struct Classes {
    pub config: GateConfig,
    ids: Vec<ClassId>,
}

impl Classes {
    pub fn new(config: GateConfig) -> Self {
        Self { ids: (1..=config.classes.len() as u8).map(ClassId).collect(), config }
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

    fn matches(&self) -> impl Iterator<Item = Match> {
        self.ids.iter().enumerate().map(|(position, &id)| Match::new(position, id))
    }
}
