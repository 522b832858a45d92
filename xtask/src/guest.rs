//! Boots a kernel under qemu, and judges what the tests in it print.

mod debian;

use std::{
    ffi::OsStr,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};

pub use self::debian::Kernel;

/// The least that a lab needs.
pub const CPUS: u32 = 2;

/// A guest that has not ended after this many seconds hangs.
const HANG: &str = "600";
/// How `timeout` says that it ended its program.
const TIMED_OUT: Option<i32> = Some(124);

/// What a guest prints if the tests pass.
const PASSED: &str = "the tests ended with status 0";

/// Even a warning ends the guest, since the gate may be what provoked it.
const BOOT_OPTIONS: &str = "quiet oops=panic panic_on_warn=1 panic=-1";

/// What the daemon says of a program that a verifier rejects, be that an optional one.
const REFUSED: &str = "the kernel refused";

#[derive(Clone, Copy)]
pub enum Architecture {
    Amd64,
    Arm64,
}

#[derive(Clone, Copy)]
pub struct Machine {
    pub architecture: Architecture,
    pub cpus: u32,
}

impl Machine {
    /// `arguments` are qemu's, and `options` the kernel's.
    pub fn boot(
        self,
        kernel: &Kernel,
        arguments: &[impl AsRef<OsStr>],
        options: &str,
    ) -> Result<()> {
        let (release, start) = (&kernel.release, Instant::now());
        eprintln!("Booting Linux {release}");
        // Emulation needs no privilege, and works inside a virtual machine.
        let (emulator, console) = match self.architecture {
            // Linux patches its running code by way of a breakpoint, whenever a hook or a quota is
            // set. With a thread for each CPU, qemu may go on running that breakpoint: a panic.
            Architecture::Amd64 => ("qemu-system-x86_64 -accel tcg,thread=single", "ttyS0"),
            Architecture::Arm64 => {
                ("qemu-system-aarch64 -accel tcg -M virt -cpu neoverse-n1", "ttyAMA0")
            }
        };
        let output = Command::new("timeout")
            // In the foreground, Ctrl-C reaches the guest too.
            .args(["--foreground", "--kill-after=5", HANG])
            .args(emulator.split(' '))
            .args(["-smp", &self.cpus.to_string(), "-m", "1536", "-no-reboot"])
            .args(["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio"])
            .args(["-append", &format!("console={console} {BOOT_OPTIONS} {options}")])
            .arg("-kernel")
            .arg(kernel.image())
            .args(arguments)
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
}
