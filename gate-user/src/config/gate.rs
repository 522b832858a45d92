//! One gate and its classes.

use std::{
    num::NonZeroU16,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, bail};
use gate_common::{abi::MAX_MATCHES, origin::CLASSES, shape::ShapeId, wire::Protocol};
use ipnet::Ipv6Net;
use serde::{Deserialize, de::DeserializeOwned};
use toml::Spanned;

use super::{Mistake, Refuse, in_plain_words, printable, values::*};
use crate::admission::{DropMode, Limit, Mode, Policy, Priority, Wait};

/// The class of those whom no other matches.
pub const DEFAULT_CLASS: &str = "default";
const MAX_CGROUPS: usize = 256;
/// Of users, databases, applications, tags and shapes together. Each sample is compared with all.
const MAX_NAMES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GateConfig {
    pub(super) name: Spanned<Name>,
    pub(super) port: Spanned<Port>,
    protocol: Option<ProtocolName>,
    mode: Option<Mode>,
    refuse: Option<Refuse>,
    limit: Option<Limit>,
    max_connections: Option<MaxConnections>,
    target: Option<Target>,
    drop_mode: Option<DropMode>,
    grace_count: Option<GraceCount>,
    newest_first: Option<bool>,
    tls_cert: Option<Spanned<PathBuf>>,
    tls_key: Option<Spanned<PathBuf>>,
    option_file: Option<PathBuf>,
    #[serde(default, rename = "class")]
    pub classes: Vec<ClassConfig>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClassConfig {
    pub(super) name: Spanned<Name>,
    #[serde(default)]
    from: Vec<Network>,
    #[serde(default)]
    cgroups: Vec<CgroupPath>,
    #[serde(default)]
    users: Vec<ServerName>,
    #[serde(default)]
    databases: Vec<ServerName>,
    #[serde(default)]
    applications: Vec<ServerName>,
    #[serde(default)]
    tags: Vec<CommentTag>,
    #[serde(default)]
    shapes: Vec<ShapeName>,
    refuse: Option<Refuse>,
    #[serde(default)]
    pub priority: Priority,
    #[serde(default)]
    pub wait: Wait,
    #[serde(default)]
    pub elastic: bool,
}

impl GateConfig {
    pub fn for_port(port: NonZeroU16) -> Self {
        toml::from_str(&format!("name = \"main\"\nport = {port}"))
            .expect("only these two are required")
    }

    pub fn name(&self) -> &str {
        &self.name.get_ref().0
    }

    pub fn port(&self) -> u16 {
        self.port.get_ref().0.get()
    }

    /// None if it is to be detected.
    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol.map(|name| name.0)
    }

    pub fn policy(&self) -> Policy {
        let default = Policy::default();
        Policy {
            mode: self.mode.unwrap_or(default.mode),
            limit: self.limit.unwrap_or(default.limit),
            target: self.target.map_or(default.target, |target| target.0),
            drop_mode: self.drop_mode.unwrap_or(default.drop_mode),
            grace_count: self.grace_count.map_or(default.grace_count, |count| count.0),
            newest_first: self.newest_first.unwrap_or(default.newest_first),
        }
    }

    /// None if it is to be read from the server.
    pub fn max_connections(&self) -> Option<u32> {
        self.max_connections?.0
    }

    /// For the default class, and for those that do not say.
    pub fn refuse(&self) -> Refuse {
        self.refuse.unwrap_or_default()
    }

    /// The statements of a bypass or a patient class are never refused.
    pub fn refuse_in(&self, class: &ClassConfig) -> Refuse {
        if class.is_never_refused() {
            Refuse::Connections
        } else {
            class.refuse.unwrap_or(self.refuse())
        }
    }

    /// Changes one tunable, whose value is written as in the file, or without its quotes.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        fn parse<T: DeserializeOwned>(key: &str, value: &str) -> Result<Option<T>> {
            let value = value.parse().unwrap_or_else(|_| toml::Value::from(value));
            T::deserialize(value).map(Some).map_err(|error| {
                anyhow!("cannot set {key}: {}", printable(&in_plain_words(error.message())))
            })
        }
        match key {
            "mode" => self.mode = parse(key, value)?,
            "refuse" => self.refuse = parse(key, value)?,
            "limit" => self.limit = parse(key, value)?,
            "max_connections" => self.max_connections = parse(key, value)?,
            "target" => self.target = parse(key, value)?,
            "drop_mode" => self.drop_mode = parse(key, value)?,
            "grace_count" => self.grace_count = parse(key, value)?,
            "newest_first" => self.newest_first = parse(key, value)?,
            _ => bail!(
                "cannot set {key:?}; the keys are mode, refuse, limit, max_connections, target, drop_mode, grace_count and newest_first"
            ),
        }
        Ok(())
    }

    pub fn class(&self, name: &str) -> Option<&ClassConfig> {
        self.classes.iter().find(|class| class.name() == name)
    }

    /// The files of the refuser's certificate chain and of its key.
    pub fn certificate(&self) -> Option<(&Path, &Path)> {
        Some((self.tls_cert.as_ref()?.get_ref(), self.tls_key.as_ref()?.get_ref()))
    }

    /// The file with the account by which MariaDB's or MySQL's reads are killed.
    pub fn option_file(&self) -> Option<&Path> {
        self.option_file.as_deref()
    }

    /// Settings that do nothing for this gate's protocol.
    pub(super) fn unusable(&self) -> Option<Mistake> {
        let protocol = self.protocol().filter(|&protocol| protocol != Protocol::Postgres)?;
        if protocol == Protocol::Mysql {
            let is_used = self.classes.iter().any(|class| !class.applications.is_empty());
            let message = "`applications` works only for postgres, not for mysql";
            return is_used.then(|| Mistake::at(&self.name, message.into()));
        }
        let needs_statements = |class: &ClassConfig| {
            class.names().next().is_some() || self.refuse_in(class) == Refuse::Statements
        };
        let message = format!(
            "`refuse`, `max_connections`, `users`, `databases`, `applications`, `tags` and `shapes` work only for SQL servers, not for {}",
            protocol.facts().name
        );
        let is_used = self.refuse() == Refuse::Statements
            || self.max_connections().is_some()
            || self.classes.iter().any(needs_statements);
        is_used.then(|| Mistake::at(&self.name, message))
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        if let (Some(alone), None) | (None, Some(alone)) = (&self.tls_cert, &self.tls_key) {
            return Err(Mistake::at(alone, "tls_cert and tls_key go together; set both".into()));
        }
        let (mut networks, mut cgroups, mut names) = (0, 0, 0);
        for (index, class) in self.classes.iter().enumerate() {
            (networks, cgroups) = (networks + class.from.len(), cgroups + class.cgroups.len());
            names += class.names().count();
            let name = class.name();
            let message = if index + 1 >= CLASSES {
                format!("a gate may have at most {} classes", CLASSES - 1)
            } else if networks > MAX_MATCHES as usize || cgroups > MAX_CGROUPS {
                format!(
                    "a gate's classes may name at most {MAX_MATCHES} networks and {MAX_CGROUPS} cgroups"
                )
            } else if names > MAX_NAMES {
                format!(
                    "a gate's classes may name at most {MAX_NAMES} users, databases, applications, tags and shapes"
                )
            } else if name == DEFAULT_CLASS {
                format!(
                    "\"{name}\" is the class of those whom no other matches; choose another name"
                )
            } else if self.classes[..index].iter().any(|earlier| earlier.name() == name) {
                format!("two classes are named \"{name}\"; rename one")
            } else if class.matchers() == 0 {
                format!(
                    "class \"{name}\" matches nobody; give it `from`, `cgroups`, `users`, `databases`, `applications`, `tags` or `shapes`"
                )
            } else if class.refuse == Some(Refuse::Statements) && class.is_never_refused() {
                format!(
                    "class \"{name}\" is never refused, as its `wait` says; remove that or its `refuse`"
                )
            } else if class.elastic && class.wait == Wait::Bypass {
                format!("class \"{name}\" cannot be both elastic and bypass; choose one")
            } else {
                continue;
            };
            return Err(Mistake::at(&class.name, message));
        }
        Ok(())
    }
}

impl ClassConfig {
    pub fn name(&self) -> &str {
        &self.name.get_ref().0
    }

    pub(super) fn matchers(&self) -> usize {
        self.from.len() + self.cgroups.len() + self.names().count()
    }

    /// All that it matches after the login, each with its kind.
    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        (self.users().map(|name| format!("user {name:?}")))
            .chain(self.databases().map(|name| format!("database {name:?}")))
            .chain(self.applications().map(|name| format!("application {name:?}")))
            .chain(self.tags().map(|tag| format!("tag {tag:?}")))
            .chain(self.shapes().map(|shape| format!("shape {shape}")))
    }

    fn is_never_refused(&self) -> bool {
        matches!(self.wait, Wait::Bypass | Wait::Patient)
    }

    pub fn users(&self) -> impl Iterator<Item = &str> {
        self.users.iter().map(|name| name.0.as_str())
    }

    pub fn databases(&self) -> impl Iterator<Item = &str> {
        self.databases.iter().map(|name| name.0.as_str())
    }

    pub fn applications(&self) -> impl Iterator<Item = &str> {
        self.applications.iter().map(|name| name.0.as_str())
    }

    /// Each is `key=value`, with no quotes and no URL encoding.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.tags.iter().map(|tag| tag.0.as_str())
    }

    pub fn shapes(&self) -> impl Iterator<Item = ShapeId> {
        self.shapes.iter().map(|shape| shape.0)
    }

    pub fn networks(&self) -> impl Iterator<Item = Ipv6Net> {
        self.from.iter().map(|network| network.0)
    }

    pub fn cgroups(&self) -> impl Iterator<Item = &Path> {
        self.cgroups.iter().map(|path| path.0.as_path())
    }
}
