//! Programs in the background.

use std::{
    fs,
    path::Path,
    process::{Child, Command, ExitStatus},
};

use anyhow::{Context, Result, ensure};
pub use nix::sys::signal::Signal;
use nix::{sys::signal::kill, unistd::Pid};
pub use programs::{Run, describe};
use tempfile::NamedTempFile;

use crate::wait;

/// A program in the background, killed when this is dropped.
pub struct Process {
    child: Child,
    line: String,
    log: NamedTempFile,
}

impl Process {
    /// Both of the program's outputs go to a file in `dir`.
    pub fn start(command: &mut Command, dir: &Path) -> Result<Self> {
        let line = describe(command);
        let log = NamedTempFile::new_in(dir)?;
        let child = command
            .stdout(log.as_file().try_clone()?)
            .stderr(log.as_file().try_clone()?)
            .spawn()
            .with_context(|| format!("cannot run `{line}`"))?;
        Ok(Self { child, line, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once it has been waited for, its number may be another process's.
        self.check_running()?;
        Ok(kill(Pid::from_raw(self.child.id().try_into()?), signal)?)
    }

    pub fn check_running(&mut self) -> Result<()> {
        let ended = self.child.try_wait()?;
        ensure!(ended.is_none(), "`{}` has ended: {}", self.line, self.log());
        Ok(())
    }

    pub fn wait_for_log(&mut self, words: &str) -> Result<()> {
        wait::until(&format!("`{}` logs \"{words}\"", self.line), || {
            self.check_running()?;
            Ok(self.log().contains(words))
        })
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait::until_some(&format!("`{}` ends", self.line), || Ok(self.child.try_wait()?))
    }

    /// Sends a signal that ends the program, and waits for that.
    pub fn end(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.wait()
    }

    /// Waits for the end, which must be a success, and returns the log.
    pub fn finish(&mut self) -> Result<String> {
        let status = self.wait()?;
        ensure!(status.success(), "`{}` failed ({status}): {}", self.line, self.log());
        Ok(self.log())
    }

    /// All that the program has written so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
