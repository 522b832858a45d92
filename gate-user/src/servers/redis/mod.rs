//! Redis and Valkey: one thread runs all commands.

use std::{collections::HashMap, sync::LazyLock};

use gate_common::{
    shape::{Hash, ShapeId},
    wire::redis::Name,
};

use super::{Kind, PLAIN};
use crate::activity::Shape;

pub(super) const KIND: Kind =
    Kind { names: &["redis-server", "valkey-server"], single_threaded: true, ..PLAIN };

/// Commands that work on data, and can take long.
const MAY_WAIT: &str = include_str!("may_wait.txt");
/// Those that block, or that run the server, its replicas or a session.
const NEVER_WAIT: &str = include_str!("never_wait.txt");

#[derive(Clone)]
pub struct Command {
    pub shape: Shape,
    pub may_wait: bool,
}

impl Command {
    fn new(text: &str, may_wait: bool) -> Self {
        let id = ShapeId(Hash::EMPTY.word(Hash::of(text.as_bytes()).0).0 as u32);
        Self { shape: Shape { id, text: text.into() }, may_wait }
    }

    /// What looks like a name may be a part of a value, so only those on the lists are ever shown.
    pub fn named(name: Name) -> &'static Self {
        static KNOWN: LazyLock<HashMap<Name, Command>> = LazyLock::new(|| {
            let list = |names: &'static str, may_wait| {
                let names = names.split_ascii_whitespace();
                names.map(move |it| (Name::of(it.as_bytes()), Command::new(it, may_wait)))
            };
            let others = [(Name::PIPELINE, "(a pipeline)"), (Name::UNKNOWN, "(other commands)")];
            let others = others.map(|(name, text)| (name, Command::new(text, false)));
            list(MAY_WAIT, true).chain(list(NEVER_WAIT, false)).chain(others).collect()
        });
        KNOWN.get(&name).unwrap_or(&KNOWN[&Name::UNKNOWN])
    }
}
