//! The config file.

use std::{
    fmt, fs,
    io::Read,
    net::SocketAddr,
    num::{NonZeroU16, NonZeroU32},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use crate::admission::Limit;

pub const CONTROL_SOCKET: &str = "/run/dbweir/control.sock";
const METRICS_LISTEN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 18289);
const LARGEST_FILE: u64 = 1 << 20;
const MOST_GATES: usize = 64;
const LONGEST_NAME: usize = 64;
const HIGHEST_LIMIT: u32 = 8192;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub control_socket: PathBuf,
    pub metrics_listen: SocketAddr,
    #[serde(rename = "gate")]
    pub gates: Vec<GateConfig>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GateConfig {
    name: Spanned<Name>,
    port: Spanned<Port>,
    #[serde(default)]
    pub limit: Limit,
    tls_cert: Option<Spanned<PathBuf>>,
    tls_key: Option<Spanned<PathBuf>>,
}

/// Text in any script that is safe in a label, a log line and a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
struct Name(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "i64")]
struct Port(NonZeroU16);

impl Default for Config {
    fn default() -> Self {
        Self {
            control_socket: CONTROL_SOCKET.into(),
            metrics_listen: METRICS_LISTEN,
            gates: Vec::new(),
        }
    }
}

impl Config {
    pub fn for_port(port: NonZeroU16) -> Self {
        let (name, port) =
            (Spanned::new(0..0, Name("main".into())), Spanned::new(0..0, Port(port)));
        Self {
            gates: vec![GateConfig {
                name,
                port,
                limit: Limit::Auto,
                tls_cert: None,
                tls_key: None,
            }],
            ..Self::default()
        }
    }

    pub fn load(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        fs::File::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the config {}", path.display()))?;
        ensure!(
            bytes.len() as u64 <= LARGEST_FILE,
            "{} is larger than the 1 MiB that a config may be",
            path.display()
        );
        let text = String::from_utf8(bytes)
            .map_err(|_| anyhow!("{} is not UTF-8; save it as that", path.display()))?;
        Self::parse(&text).map_err(|mistake| {
            let line = 1 + text.as_bytes()[..mistake.at.start]
                .iter()
                .filter(|&&byte| byte == b'\n')
                .count();
            // The message may quote the file.
            let message: String =
                mistake.message.chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
            anyhow!("{}, line {line}: {message}", path.display())
        })
    }

    fn parse(text: &str) -> Result<Self, Mistake> {
        let config: Self = toml::from_str(text).map_err(|error| Mistake {
            at: error.span().unwrap_or_default(),
            message: error.message().into(),
        })?;
        if let Some(gate) = config.gates.get(MOST_GATES) {
            return Err(Mistake::at(
                &gate.name,
                format!("there may be at most {MOST_GATES} gates"),
            ));
        }
        for (index, gate) in config.gates.iter().enumerate() {
            if let (Some(alone), None) | (None, Some(alone)) = (&gate.tls_cert, &gate.tls_key) {
                return Err(Mistake::at(
                    alone,
                    "tls_cert and tls_key go together; set both".into(),
                ));
            }
            for earlier in &config.gates[..index] {
                if earlier.name() == gate.name() {
                    return Err(Mistake::at(
                        &gate.name,
                        format!("two gates are named \"{}\"; rename one", gate.name()),
                    ));
                }
                if earlier.port() == gate.port() {
                    let message = format!(
                        "gate \"{}\" has port {} already; remove one",
                        earlier.name(),
                        gate.port()
                    );
                    return Err(Mistake::at(&gate.port, message));
                }
            }
        }
        Ok(config)
    }
}

impl GateConfig {
    pub fn name(&self) -> &str {
        &self.name.get_ref().0
    }

    pub fn port(&self) -> u16 {
        self.port.get_ref().0.get()
    }

    /// The files of the refuser's certificate chain and of its key.
    pub fn certificate(&self) -> Option<(&Path, &Path)> {
        Some((self.tls_cert.as_ref()?.get_ref(), self.tls_key.as_ref()?.get_ref()))
    }
}

#[derive(Debug)]
struct Mistake {
    at: Range<usize>,
    message: String,
}

impl Mistake {
    fn at<T>(value: &Spanned<T>, message: String) -> Self {
        Self { at: value.span(), message }
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.trim().is_empty()
            || name.chars().count() > LONGEST_NAME
            || name.contains(char::is_control)
        {
            return Err(format!(
                "a name must have 1 to {LONGEST_NAME} characters, and no control characters"
            ));
        }
        Ok(Self(name))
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

#[cfg(test)]
mod tests {
    use super::*;

    fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        Config::load(file.path())
            .map_err(|error| format!("{error:#}").replace(file.path().to_str().unwrap(), "FILE"))
    }

    #[test]
    fn a_file_from_windows_reads_like_any_other() {
        let config =
            load("\u{feff}[[gate]]\r\nname = \"注文\"\r\nport = 5432\r\nlimit = 8").unwrap();
        let gate = &config.gates[0];
        assert_eq!(
            (gate.name(), gate.port(), gate.limit),
            ("注文", 5432, Limit::Fixed(8.try_into().unwrap()))
        );
        assert_eq!(config.metrics_listen.to_string(), "127.0.0.1:18289");
    }

    #[test]
    fn mistakes_name_their_line_and_cause() {
        let gate = "[[gate]]\nname = \"a\"\nport = 1\n";
        for (rest, expected) in [
            ("limt = 2", "FILE, line 4: unknown field `limt`"),
            (
                "limit = 0",
                "FILE, line 4: invalid value: integer `0`, expected a limit of \"auto\" or a number from 1",
            ),
            ("limit = \"many\"", "FILE, line 4: invalid value: string \"many\", expected a limit"),
            ("[[gate]]\nname = \"a\"\nport = 2", "FILE, line 5: two gates are named \"a\""),
            ("[[gate]]\nname = \"b\"\nport = 1", "FILE, line 6: gate \"a\" has port 1 already"),
            (
                "[[gate]]\nname = \"b\"\nport = 70000",
                "FILE, line 6: port must be from 1 to 65535, not 70000",
            ),
            ("[[gate]]\nname = \"\\u001b[2J\"\nport = 2", "FILE, line 5: a name must have"),
            ("[[gate]]\nport = 2", "FILE, line 4: missing field `name`"),
            ("\"\\u001b\" = 2", "FILE, line 4: unknown field ` `"),
        ] {
            let error = load(format!("{gate}{rest}")).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn what_is_no_config_is_refused() {
        assert_eq!(load(b"\xff\xfe[\0").unwrap_err(), "FILE is not UTF-8; save it as that");
        assert!(Config::load(Path::new("/dev/zero")).unwrap_err().to_string().contains("1 MiB"));
    }
}
