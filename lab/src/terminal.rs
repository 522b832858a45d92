//! A full-screen program in a pseudo-terminal, seen as its user sees it.

use std::{
    io::{self, PipeWriter, Write},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{Lab, process::Process, wait};

const ROWS: u16 = 32;
const COLUMNS: u16 = 110;

pub struct Terminal {
    /// Its log is all that was sent to the terminal, and its exit code is the program's.
    pub process: Process,
    keyboard: PipeWriter,
}

impl Terminal {
    /// Runs the program and the arguments of `command`, on the clients' host.
    pub fn open(lab: &Lab, command: &Command) -> Result<Self> {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let quoted =
            words.map(|word| format!(" '{}'", word.to_string_lossy().replace('\'', r"'\''")));
        let line = format!("stty rows {ROWS} cols {COLUMNS}; exec{}", String::from_iter(quoted));
        let (keys, keyboard) = io::pipe()?;
        let mut script = lab.client.command("script");
        script.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
        script.env("TERM", "xterm-256color").stdin(keys);
        Ok(Self { process: Process::start(&mut script, lab.dir())?, keyboard })
    }

    pub fn press(&mut self, key: char) -> Result<()> {
        Ok(write!(self.keyboard, "{key}")?)
    }

    pub fn screen(&self) -> vt100::Screen {
        let mut parser = vt100::Parser::new(ROWS, COLUMNS, 0);
        parser.process(self.process.log().as_bytes());
        parser.screen().clone()
    }

    pub fn wait_until(&mut self, what: &str, shows: impl Fn(&str) -> bool) -> Result<()> {
        wait::until(what, || {
            self.process.check_running()?;
            Ok(shows(&self.screen().contents()))
        })
        .with_context(|| format!("the screen is now:\n{}", self.screen().contents()))
    }
}
