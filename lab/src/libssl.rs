//! Private copies of libssl. The gate probes the file that its server has mapped, and a probe
//! affects all who map that file.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::process::Run;

/// Copies the libssl that `program` links into `libraries`, unless it is there already.
pub(crate) fn copy_for(program: &Path, libraries: &Path) -> Result<PathBuf> {
    let linked = Command::new("ldd").arg(program).run()?;
    let shared = linked.split_whitespace().find(|word| word.contains("/libssl.so"));
    let shared = Path::new(shared.context("the server does not link libssl")?);
    let private = libraries.join(shared.file_name().unwrap_or_default());
    if !private.exists() {
        fs::create_dir_all(libraries)?;
        fs::copy(shared, &private)?;
    }
    Ok(private)
}

/// The loader would fall back on the host's own copy without a word.
pub(crate) fn check_private(pid: &str, libraries: &Path) -> Result<()> {
    let mapped = mapped_libssl(pid)?;
    ensure!(
        mapped.iter().all(|file| file.starts_with(libraries)),
        "the server maps a libssl that is not the lab's: {mapped:?}"
    );
    Ok(())
}

/// The files named like libssl that a process has mapped.
pub fn mapped_libssl(pid: &str) -> Result<BTreeSet<PathBuf>> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    Ok(maps.split_whitespace().filter(|word| word.contains("/libssl")).map(PathBuf::from).collect())
}
