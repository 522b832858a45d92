//! A shape or a client as a kind and a name, which is how people and files give one.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Kind;
use crate::activity::Target;

#[derive(Serialize, Deserialize)]
struct Named {
    kind: Kind,
    name: String,
}

impl Target {
    pub fn named(kind: Kind, name: &str) -> Result<Self, String> {
        match kind {
            Kind::User => Ok(Self::User(name.into())),
            Kind::Application => Ok(Self::Application(name.into())),
            Kind::Shape => name.parse().map(Self::Shape).map_err(|_| {
                format!("a shape is 8 hex digits, as `dbweir top` prints it, not {name:?}")
            }),
            Kind::Address => {
                let single = name.parse().map(|address: IpAddr| address.to_canonical().into());
                let network = single.or_else(|_| name.parse::<IpNet>()).map_err(|_| {
                    format!("{name:?} is not an address, or a network such as 10.0.5.0/24")
                });
                Ok(Self::Address(network?.trunc()))
            }
        }
    }

    /// A client may have chosen it, so it may hold any character.
    pub fn name(&self) -> String {
        match self {
            Self::Shape(id) => id.to_string(),
            Self::User(name) | Self::Application(name) => name.clone(),
            Self::Address(one) if one.prefix_len() == one.max_prefix_len() => {
                one.addr().to_string()
            }
            Self::Address(network) => network.to_string(),
        }
    }
}

impl Serialize for Target {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Named { kind: Kind::of(self), name: self.name() }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Target {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Named { kind, name } = Named::deserialize(deserializer)?;
        Self::named(kind, &name).map_err(de::Error::custom)
    }
}
