//! Boots Debian's kernels under qemu, and tries the release binary in each.

mod debian;
mod initramfs;

use std::{
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};

use self::debian::Kernel;
use crate::setup;

/// A guest that has not ended after this many seconds hangs.
const HANG: &str = "300";
/// How `timeout` says that it ended its program.
const TIMED_OUT: Option<i32> = Some(124);

/// What `init.sh` prints if the tests pass.
const PASSED: &str = "the tests ended with status 0";

/// Even a warning ends the guest, since the gate may be what provoked it.
const BOOT_OPTIONS: &str = "console=ttyS0 quiet oops=panic panic_on_warn=1 panic=-1";

/// What the daemon says of a program that a verifier rejects, be that an optional one.
const REFUSED: &str = "the kernel refused";

/// Runs `tests` on the newest kernel of each series. On the oldest, and on both if there are no
/// tests, it only loads every program.
pub fn test(
    series: &[String],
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
            failures.extend(boot_all(&kernels, initramfs.path(), filter));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

/// Returns the failures.
fn boot_all(kernels: &[Kernel], initramfs: &Path, filter: Option<&str>) -> Vec<String> {
    thread::scope(|scope| {
        let boot = |kernel| scope.spawn(move || boot(kernel, initramfs, filter));
        let guests = Vec::from_iter(kernels.iter().map(boot));
        let outcomes = guests.into_iter().map(|guest| guest.join().expect("booting cannot panic"));
        outcomes.filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    })
}

fn boot(kernel: &Kernel, initramfs: &Path, filter: Option<&str>) -> Result<()> {
    let (release, start) = (&kernel.release, Instant::now());
    eprintln!("Booting Linux {release}");
    let output = Command::new("timeout")
        // In the foreground, Ctrl-C reaches the guest too.
        .args(["--foreground", "--kill-after=5", HANG, "qemu-system-x86_64"])
        // Emulation needs no privilege, and works inside a virtual machine. A lab needs two CPUs.
        .args(["-accel", "tcg", "-smp", "2", "-m", "1536", "-no-reboot"])
        .args(["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio"])
        .args(["-append", &format!("{BOOT_OPTIONS} -- {}", filter.unwrap_or_default())])
        .arg("-kernel")
        .arg(kernel.image())
        .arg("-initrd")
        .arg(initramfs)
        .stdin(Stdio::null())
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run qemu")?;
    let console = String::from_utf8_lossy(&output.stdout).replace('\r', "");
    println!("\n== Linux {release}, {:.0?}\n{console}", start.elapsed());
    if output.status.code() == TIMED_OUT {
        bail!("Linux {release} hung for {HANG} s");
    }
    ensure!(output.status.success(), "qemu failed with Linux {release} ({})", output.status);
    ensure!(!console.contains("Kernel panic"), "Linux {release} panicked");
    ensure!(!console.contains(REFUSED), "Linux {release} refused a program");
    ensure!(console.lines().any(|line| line == PASSED), "the tests failed on Linux {release}");
    Ok(())
}
