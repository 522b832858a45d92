//! Debian's kernels for virtual machines: downloaded and unpacked, never installed.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use programs::Run;

use crate::setup;

pub struct Kernel {
    /// As `uname -r` gives it.
    pub release: String,
    /// The package's files.
    root: PathBuf,
}

impl Kernel {
    /// The oldest and the newest kernel that apt offers of a series such as 6.1, or the one of a
    /// release such as 6.1.0-47.
    pub fn fetch_ends(series: &str) -> Result<Vec<Self>> {
        Self::fetch_as_listed(series).or_else(|error| {
            // Debian withdraws a kernel soon after the next one is out.
            eprintln!("{error:#}; updating the package lists, as root");
            setup::update_package_lists();
            Self::fetch_as_listed(series)
        })
    }

    fn fetch_as_listed(series: &str) -> Result<Vec<Self>> {
        // Metapackages have no third number.
        let pattern = r"^linux-image-[0-9]+\.[0-9]+\.[0-9].*-cloud-amd64$";
        let listed = Command::new("apt-cache").args(["search", "--names-only", pattern]).run()?;
        let ends = ends_among(&listed, series);
        ensure!(!ends.is_empty(), "apt offers no Linux {series}; Debian 12 has 6.1 and 6.12");
        ends.into_iter().map(Self::fetch).collect()
    }

    fn fetch(release: &str) -> Result<Self> {
        let cache = env::current_exe()?.with_file_name("kernels");
        let kernel = Self { release: release.into(), root: cache.join(release) };
        if !kernel.root.exists() {
            eprintln!("Downloading Linux {release}");
            fs::create_dir_all(&cache)?;
            let scratch = tempfile::tempdir_in(cache)?;
            let package = format!("linux-image-{release}");
            Command::new("apt-get").args(["download", &package]).current_dir(&scratch).run()?;
            let deb = fs::read_dir(&scratch)?.next().context("apt downloaded nothing")??.path();
            let unpacked = scratch.path().join("root");
            Command::new("dpkg-deb").arg("--extract").args([&deb, &unpacked]).run()?;
            fs::rename(unpacked, &kernel.root)?;
        }
        Ok(kernel)
    }

    /// The one among a system's files.
    pub fn unpacked_in(root: &Path) -> Result<Self> {
        let modules =
            fs::read_dir(root.join("lib/modules"))?.next().context("it has no kernel")??;
        Ok(Self { release: modules.file_name().display().to_string(), root: root.into() })
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// A module's file, which may be compressed.
    pub fn module(&self, name: &str) -> Result<PathBuf> {
        let pattern = format!("{name}.ko*");
        let found = Command::new("find").arg(&self.root).args(["-name", &pattern]).run()?;
        let file = found.lines().next().map(PathBuf::from);
        file.with_context(|| format!("Linux {} has no module {name}", self.release))
    }
}

/// The oldest release of a series, and the newest if that is another.
fn ends_among<'t>(packages: &'t str, series: &str) -> Vec<&'t str> {
    let numbers = |release: &str| {
        let words = release.split(|letter: char| !letter.is_ascii_digit());
        Vec::from_iter(words.filter_map(|word| word.parse::<u32>().ok()))
    };
    let names = packages.lines().filter_map(|line| line.split(' ').next());
    let releases = names.filter_map(|name| name.strip_prefix("linux-image-"));
    let mut releases =
        Vec::from_iter(releases.filter(|it| numbers(it).starts_with(&numbers(series))));
    releases.sort_by_key(|release| numbers(release));
    let mut ends =
        Vec::from_iter([releases.first(), releases.last()].into_iter().flatten().copied());
    ends.dedup();
    ends
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_ordered_by_number_within_their_series() {
        let listed = "linux-image-6.1.0-10-cloud - Linux\nlinux-image-6.12.9-cloud - Linux\n\
                      linux-image-6.1.0-100-cloud - Linux\nlinux-image-6.1.0-9-cloud - Linux\n";
        assert_eq!(ends_among(listed, "6.1"), ["6.1.0-9-cloud", "6.1.0-100-cloud"]);
        assert_eq!(ends_among(listed, "6.1.0-10"), ["6.1.0-10-cloud"]);
        assert_eq!(ends_among(listed, "5.10"), [""; 0]);
    }
}
