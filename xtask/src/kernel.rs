//! Boots Debian's kernels under qemu, and tries the release binary in each.

mod initramfs;

use std::{path::Path, thread};

use anyhow::{Result, ensure};

pub use self::initramfs::Source;
use crate::{
    guest::{Architecture, Kernel, Machine},
    setup,
};

/// Runs `tests` on the newest kernel of each series. On the oldest, and on both if there are no
/// tests, it only loads every program.
pub fn test(
    series: &[String],
    cpus: u32,
    binary: &Path,
    tests: Option<&Path>,
    filter: Option<&str>,
) -> Result<()> {
    setup::install_emulators()?;
    let (mut to_load, mut to_test) = (Vec::new(), Vec::new());
    for series in series {
        let mut ends = Kernel::fetch_ends(series)?;
        to_test.extend(ends.pop_if(|_| tests.is_some()));
        to_load.extend(ends);
    }
    let source = Source { root: Path::new("/"), architecture: Architecture::Amd64 };
    let guests = Guests { source, binary, cpus, filter };
    report([guests.boot(&to_load, None)?, guests.boot(&to_test, tests)?].concat())
}

pub fn report(failures: Vec<String>) -> Result<()> {
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

pub struct Guests<'g> {
    pub source: Source<'g>,
    pub binary: &'g Path,
    pub cpus: u32,
    pub filter: Option<&'g str>,
}

impl Guests<'_> {
    /// All at once. Returns the failures.
    pub fn boot(&self, kernels: &[Kernel], tests: Option<&Path>) -> Result<Vec<String>> {
        if kernels.is_empty() {
            return Ok(Vec::new());
        }
        let initramfs = initramfs::build(self.source, kernels, self.binary, tests)?;
        let arguments = &["-initrd".as_ref(), initramfs.path()];
        let options = &format!("-- {}", self.filter.unwrap_or_default());
        let machine = Machine { architecture: self.source.architecture, cpus: self.cpus };
        Ok(thread::scope(|scope| {
            let boot = |kernel| scope.spawn(move || machine.boot(kernel, arguments, options));
            let guests = Vec::from_iter(kernels.iter().map(boot));
            let outcomes = guests.into_iter().map(|it| it.join().expect("booting cannot panic"));
            outcomes.filter_map(Result::err).map(|error| format!("{error:#}")).collect()
        }))
    }
}
