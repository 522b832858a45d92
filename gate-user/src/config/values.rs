//! Single values, each checked as it is read, so that a mistake has a line.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    num::{NonZeroU16, NonZeroU32},
    path::{Component, PathBuf},
    time::Duration,
};

use gate_common::{shape::ShapeId, wire::Protocol};
use ipnet::{IpNet, Ipv6Net};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{admission::Limit, servers::protocol_named};

const MAX_NAME_CHARS: usize = 64;
const HIGHEST_LIMIT: u32 = 8192;
/// More than any server allows.
const MAX_CONNECTIONS: i64 = 1_000_000;
/// PostgreSQL cuts a name to this many bytes, so a longer one would never match.
const MAX_SERVER_NAME: usize = 63;

/// What the gate may turn away under overload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Refuse {
    #[default]
    Connections,
    /// As well as connections.
    Statements,
}

/// The name of a user, a database or an application.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ServerName(pub String);

/// A `key=value` of a sqlcommenter comment, with no quotes and no URL encoding.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct CommentTag(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ShapeName(pub ShapeId);

/// Text in any script that is safe in a label, a log line and a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "i64")]
pub struct Port(pub NonZeroU16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Target(pub Duration);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "i64")]
pub struct GraceCount(pub NonZeroU32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ProtocolName(pub Protocol);

/// IPv4 networks are mapped to IPv6, as the kernel side sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Network(pub Ipv6Net);

/// Relative to the root of the version 2 tree.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct CgroupPath(pub PathBuf);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.trim().is_empty()
            || name.chars().count() > MAX_NAME_CHARS
            || super::printable(&name) != name
        {
            return Err(format!(
                "a name must have 1 to {MAX_NAME_CHARS} characters, and no control characters"
            ));
        }
        Ok(Self(name))
    }
}

impl TryFrom<String> for ServerName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.len() > MAX_SERVER_NAME {
            return Err(format!(
                "the server cuts names to {MAX_SERVER_NAME} bytes; write {name:?} as `dbweir top` shows it"
            ));
        }
        Ok(Self(name))
    }
}

impl TryFrom<String> for CommentTag {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // In a comment, the value is in quotes.
        let pair =
            text.split_once('=').map(|(key, value)| (key.trim(), value.trim().trim_matches('\'')));
        match pair {
            Some((key, value)) if !key.is_empty() => Ok(Self(format!("{key}={value}"))),
            _ => Err(format!(
                "{text:?} is not a tag; write a key and a value, as in \"route=/export\""
            )),
        }
    }
}

impl TryFrom<String> for ShapeName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.trim().parse().map(Self).map_err(|_| {
            format!("a shape is 8 hex digits, as `dbweir top` prints it, not {text:?}")
        })
    }
}

impl TryFrom<i64> for Port {
    type Error = String;

    fn try_from(port: i64) -> Result<Self, String> {
        let valid = u16::try_from(port).ok().and_then(NonZeroU16::new);
        valid.map(Self).ok_or_else(|| format!("port must be from 1 to 65535, not {port}"))
    }
}

impl<'de> Deserialize<'de> for Limit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Limit;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "a limit of \"auto\" or a number from 1 to {HIGHEST_LIMIT}")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Limit, E> {
                if text == "auto" {
                    Ok(Limit::Auto)
                } else {
                    Err(E::invalid_value(de::Unexpected::Str(text), &self))
                }
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Limit, E> {
                let limit = u32::try_from(number)
                    .ok()
                    .filter(|&limit| limit <= HIGHEST_LIMIT)
                    .and_then(NonZeroU32::new);
                limit
                    .map(Limit::Fixed)
                    .ok_or_else(|| E::invalid_value(de::Unexpected::Signed(number), &self))
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

/// None if it is to be read from the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct MaxConnections(pub Option<u32>);

impl TryFrom<toml::Value> for MaxConnections {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::String(word) if word == "auto" => Ok(Self(None)),
            toml::Value::Integer(number @ 1..=MAX_CONNECTIONS) => Ok(Self(Some(number as u32))),
            _ => Err(format!(
                "max_connections must be \"auto\" or a number from 1 to {MAX_CONNECTIONS}, not {value}"
            )),
        }
    }
}

impl TryFrom<toml::Value> for Target {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let range = Duration::from_millis(1)..=Duration::from_secs(1);
        let time = value.as_str().and_then(|text| humantime::parse_duration(text).ok());
        time.filter(|time| range.contains(time)).map(Self).ok_or_else(|| {
            format!("target must be a time from \"1ms\" to \"1s\", with its unit as in \"20ms\", not {value}")
        })
    }
}

/// An address and a port. The one name that needs no resolver is taken too.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.strip_prefix("localhost:").map(|port| format!("127.0.0.1:{port}"));
    numeric.as_deref().unwrap_or(text).parse().map_err(|_| {
        format!(
            "{text:?} is not an address and a port; write \"127.0.0.1:18289\", or \"0.0.0.0:18289\" for all addresses"
        )
    })
}

pub fn deserialize_listen_address<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<SocketAddr, D::Error> {
    let value = toml::Value::deserialize(from)?;
    listen_address(value.as_str().unwrap_or(&value.to_string())).map_err(de::Error::custom)
}

impl TryFrom<i64> for GraceCount {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        let valid =
            u32::try_from(count).ok().filter(|&count| count <= 1000).and_then(NonZeroU32::new);
        valid.map(Self).ok_or_else(|| format!("grace_count must be from 1 to 1000, not {count}"))
    }
}

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from)) {
            Ok(IpNet::V4(net)) => {
                Ok(Self(Ipv6Net::new_assert(net.network().to_ipv6_mapped(), 96 + net.prefix_len())))
            }
            Ok(IpNet::V6(net)) => Ok(Self(net.trunc())),
            Err(_) => {
                Err(format!("{text:?} is not an address, or a network such as \"10.0.5.0/24\""))
            }
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0.network().to_ipv4_mapped() {
            Some(address) => write!(f, "{address}/{}", self.0.prefix_len().saturating_sub(96)),
            None => self.0.fmt(f),
        }
    }
}

impl TryFrom<String> for CgroupPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // `/proc` and `systemctl` show a cgroup with a slash in front.
        let path = PathBuf::from(text.trim_matches('/'));
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
        if !is_plain
            || path.as_os_str().is_empty()
            || path.starts_with("sys/fs/cgroup")
            || path.iter().count() >= 16
        {
            return Err(format!(
                "{text:?} must be a path below the cgroup root, such as \"system.slice/backup.service\""
            ));
        }
        Ok(Self(path))
    }
}

impl TryFrom<String> for ProtocolName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let names: Vec<_> = Protocol::ALL.iter().map(|protocol| protocol.facts().name).collect();
        let found = protocol_named(&text).map(Self);
        found.ok_or_else(|| format!("protocol must be one of {}, not {text:?}", names.join(", ")))
    }
}
