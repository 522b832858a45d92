//! A small process that puts weights back when the daemon cannot: unlike its hooks, they outlive it.

use std::{
    fs::File,
    io::{self, PipeWriter, Read, Write},
    os::{fd::AsFd, unix::process::CommandExt},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::{prctl, signal::SigSet},
    unistd::setsid,
};

use crate::kernel::{
    privileges::{self, Urgency},
    wake::wait_to_read,
    weight::{self, Ledger},
};

/// Not the daemon's, so that `pkill dbweir` leaves it to its work.
const NAME: &std::ffi::CStr = c"weight-guardian";
/// Five beats, which come each tick while any weight is lowered.
const PATIENCE: Duration = Duration::from_millis(500);

/// The daemon's end. Dropping it ends the guardian.
pub struct Guardian {
    beats: Option<PipeWriter>,
    child: Child,
}

impl Guardian {
    /// Its standard input is the beats, and its standard output the ledger.
    pub fn start(ledger: &Ledger) -> Result<Self> {
        let (reader, beats) = io::pipe()?;
        fcntl(&beats, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let child = Command::new("/proc/self/exe")
            .arg0(NAME.to_str()?)
            .arg("guard")
            .stdin(reader)
            .stdout(ledger.file().try_clone()?)
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start the guardian of CPU weights")?;
        Ok(Self { beats: Some(beats), child })
    }

    /// False if it has died.
    pub fn beat(&self) -> bool {
        self.beats.as_ref().is_some_and(|mut beats| beats.write(&[0]).is_ok())
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        self.beats = None;
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The guardian's own work. It restores each time that the beats stop, and ends with the daemon.
pub fn run() -> Result<()> {
    // What is meant for the daemon's terminal or its whole service must not end it first.
    SigSet::all().thread_block()?;
    setsid()?;
    prctl::set_name(NAME)?;
    privileges::schedule(Urgency::Ahead);
    let mut beats = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let ledger = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    while beats.read(&mut [0; 64])? > 0 {
        if wait_to_read([beats.as_fd()], PATIENCE) == [false] {
            let _ = weight::restore(&ledger);
        }
    }
    Ok(weight::restore(&ledger)?)
}
