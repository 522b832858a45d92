//! The config file.

mod changes;
mod gate;
mod shadows;
mod values;

use std::{
    fs,
    io::Read,
    net::SocketAddr,
    num::NonZeroU16,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use toml::Spanned;

pub use self::{
    changes::Change,
    gate::{DEFAULT_CLASS, GateConfig},
    values::{Refuse, listen_address},
};

pub const CONTROL_SOCKET: &str = "/run/dbweir/control.sock";
const METRICS_LISTEN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 18289);
const LARGEST_FILE: u64 = 1 << 20;
const MAX_GATES: usize = gate_common::abi::MAX_GATES as usize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub control_socket: PathBuf,
    #[serde(deserialize_with = "values::deserialize_listen_address")]
    pub metrics_listen: SocketAddr,
    #[serde(rename = "gate")]
    pub gates: Vec<GateConfig>,
    /// What is valid but can hardly be meant, each with its line.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            control_socket: CONTROL_SOCKET.into(),
            metrics_listen: METRICS_LISTEN,
            gates: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

impl Config {
    pub fn for_port(port: NonZeroU16) -> Self {
        Self { gates: vec![GateConfig::for_port(port)], ..Self::default() }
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
        let locate = |mistake: Mistake| {
            let before = &text.as_bytes()[..mistake.at.start];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            format!("{}, line {line}: {}", path.display(), printable(&mistake.message))
        };
        let mut config = Self::parse(&text).map_err(|mistake| anyhow!(locate(mistake)))?;
        let doubts =
            config.gates.iter().flat_map(|gate| shadows::find(gate).chain(gate.unusable()));
        config.warnings = doubts.map(locate).collect();
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self, Mistake> {
        let config: Self = toml::from_str(text).map_err(|error| {
            let at = error.span().unwrap_or_default();
            let hint = look_alike(text, at.start).unwrap_or_default();
            Mistake { at, message: in_plain_words(error.message()) + &hint }
        })?;
        if let Some(gate) = config.gates.get(MAX_GATES) {
            return Err(Mistake::at(&gate.name, format!("there may be at most {MAX_GATES} gates")));
        }
        for (index, gate) in config.gates.iter().enumerate() {
            gate.check()?;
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

/// Puts the parser's words for types into those of somebody who is writing the file.
fn in_plain_words(message: &str) -> String {
    const WORDS: [(&str, &str); 4] = [
        (
            "invalid type: map, expected a sequence",
            "there may be several of these, so write double brackets: [[gate]] or [[gate.class]]",
        ),
        ("expected a sequence", "expected a list; put it in square brackets"),
        ("expected i64", "expected a whole number, with no quotes"),
        ("expected a boolean", "expected true or false, with no quotes"),
    ];
    WORDS.iter().fold(message.into(), |message, (theirs, ours)| message.replace(theirs, ours))
}

/// Text that was pasted from a web page can be wrong in a way that nobody sees.
fn look_alike(text: &str, at: usize) -> Option<String> {
    let (before, _) = text.split_at_checked(at)?;
    let line = text[before.rfind('\n').map_or(0, |end| end + 1)..].split(['\n', '#']).next()?;
    let is_odd = |&letter: &char| {
        "“”‘’\u{200b}".contains(letter) || (letter.is_whitespace() && !letter.is_ascii())
    };
    let code = u32::from(line.chars().find(is_odd)?);
    Some(format!("; the line has U+{code:04X}, so retype it with plain spaces and quotes"))
}

/// Makes other people's text safe for a terminal.
pub fn printable(text: &str) -> String {
    // These break lines, or reorder what is around them.
    let is_layout = |letter| matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|letter: char| letter.is_control() || is_layout(letter), " ")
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

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
