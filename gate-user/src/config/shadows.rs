//! Finds what a class names in vain, because a client belongs to the first class that matches.

use std::collections::HashSet;

use ipnet::Ipv6Net;

use super::{GateConfig, Mistake, gate::ClassConfig, values::Network};

pub(super) fn find(gate: &GateConfig) -> impl Iterator<Item = Mistake> {
    gate.classes.iter().enumerate().filter_map(|(index, class)| {
        let earlier = &gate.classes[..index];
        let lost = shadowed(class, earlier);
        // The first class by which the first loss is complete.
        let first = lost.first()?;
        let culprit = (0..index).find(|&at| shadowed(class, &earlier[..=at]).contains(first))?;
        let (name, culprit) = (class.name(), earlier[culprit].name());
        let loss = match lost.len() {
            all if all == class.matchers() => "matches nobody".into(),
            _ => format!("never gets {}", lost.join(", ")),
        };
        let message = format!(
            "class \"{name}\" {loss}, because \"{culprit}\" comes first and takes {first}; move \"{name}\" above it"
        );
        Some(Mistake::at(&class.name, message))
    })
}

/// Those of a class's matchers that `earlier` classes cover wholly.
fn shadowed(class: &ClassConfig, earlier: &[ClassConfig]) -> Vec<String> {
    let taken = Ipv6Net::aggregate(&earlier.iter().flat_map(ClassConfig::networks).collect());
    let networks = class.networks().filter(|network| taken.iter().any(|it| it.contains(network)));
    let cgroups = class.cgroups().filter(|cgroup| {
        earlier.iter().flat_map(ClassConfig::cgroups).any(|above| cgroup.starts_with(above))
    });
    let networks = networks.map(|network| Network(network).to_string());
    let named = HashSet::<_>::from_iter(earlier.iter().flat_map(ClassConfig::names));
    let names = class.names().filter(|name| named.contains(name));
    networks.chain(cgroups.map(|path| path.display().to_string())).chain(names).collect()
}
