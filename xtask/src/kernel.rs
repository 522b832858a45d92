//! Boots Debian's kernels under qemu, and tries the release binary in each.

mod initramfs;

use std::{path::Path, thread};

use anyhow::{Result, ensure};

use crate::{
    guest::{self, Kernel},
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
    let mut failures = Vec::new();
    for (kernels, tests) in [(to_load, None), (to_test, tests)] {
        if !kernels.is_empty() {
            let initramfs = initramfs::build(&kernels, binary, tests)?;
            failures.extend(boot_all(&kernels, cpus, initramfs.path(), filter));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

/// Returns the failures.
fn boot_all(kernels: &[Kernel], cpus: u32, initramfs: &Path, filter: Option<&str>) -> Vec<String> {
    let (arguments, options) =
        (&["-initrd".as_ref(), initramfs], &format!("-- {}", filter.unwrap_or_default()));
    thread::scope(|scope| {
        let boot = |kernel| scope.spawn(move || guest::boot(kernel, cpus, arguments, options));
        let guests = Vec::from_iter(kernels.iter().map(boot));
        let outcomes = guests.into_iter().map(|guest| guest.join().expect("booting cannot panic"));
        outcomes.filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    })
}
