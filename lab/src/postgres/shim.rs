//! Preloaded libraries that make PostgreSQL listen in ways for which it has no setting.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::process::Run;

#[derive(Clone, Copy)]
pub(crate) enum Shim {
    DualStack,
    Multipath,
    /// The listeners are bound to `eth0`.
    BoundToWire,
}

impl Shim {
    /// Returns the path of the library.
    pub(super) fn compile(self, dir: &Path) -> Result<PathBuf> {
        const LISTENER: &str = include_str!("listener.c");
        let (code, definition) = match self {
            Self::DualStack => (include_str!("dual_stack.c"), None),
            Self::Multipath => (LISTENER, Some("-DPROTOCOL=IPPROTO_MPTCP")),
            Self::BoundToWire => (LISTENER, Some("-DDEVICE=\"eth0\"")),
        };
        let (source, library) = (dir.join("shim.c"), dir.join("shim.so"));
        fs::write(&source, code)?;
        let mut cc = Command::new("cc");
        cc.args(definition).args(["-shared", "-fPIC", "-o"]).args([&library, &source]).run()?;
        Ok(library)
    }
}
