//! What `dbweir set` has changed. It stands until a reload, through crashes and restarts: an off
//! switch that turned itself back on would be none.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use tracing::warn;

use crate::{
    config::GateConfig,
    snapshot::Override,
    state_file::{StateFile, Versioned},
};

/// Keys and values, by the gate's port.
type Settings = BTreeMap<u16, BTreeMap<String, String>>;

pub struct Overrides {
    file: StateFile<Versioned<Settings>>,
}

impl Overrides {
    pub fn of(control_socket: &Path) -> Self {
        Self { file: StateFile::lasting(control_socket, "overrides") }
    }

    /// Applies what an earlier daemon was told.
    pub fn apply<'c>(&self, configs: impl Iterator<Item = &'c mut GateConfig>) {
        let mut settings = self.file.load();
        for config in configs {
            for (key, value) in settings.remove(&config.port()).unwrap_or_default() {
                let result = config.set(&key, &value);
                let gate = config.name();
                match result {
                    Ok(()) => warn!(gate, "{key}={value} from `dbweir set` stands until a reload"),
                    Err(error) => warn!(gate, "{error:#}"),
                }
            }
        }
    }

    pub fn save(&self, overrides: Vec<Override>) -> Result<()> {
        let mut settings = Settings::new();
        for Override { port, key, value, .. } in overrides {
            settings.entry(port).or_default().insert(key, value);
        }
        self.file.save(settings)
    }
}
