//! The daemon's one session on the server. After the login it only kills.

use std::{collections::VecDeque, os::unix::net::UnixStream, path::Path};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::{Layout, account::Account, connection::Connection};
use crate::kernel::task;

/// Each of these lets an account kill other accounts' statements.
const PRIVILEGES: [&str; 4] = ["ALL PRIVILEGES", "CONNECTION ADMIN", "CONNECTION_ADMIN", "SUPER"];
const REMEDY: &str = "set `option_file` to a file with the user and password of an account that has CONNECTION ADMIN";

/// What a kill names.
#[derive(Clone, Copy)]
pub enum Victim {
    /// The server gives no id twice.
    Statement(u64),
    Connection(u64),
}

pub struct Admin {
    connection: Connection,
    /// The server's thread that runs the kills.
    pub thread: u32,
    /// The PIDs of the threads that kills are on their way to, the oldest first.
    unanswered: VecDeque<u32>,
}

impl Admin {
    /// Its error says what is missing.
    pub fn connect(layout: &Layout, option_file: Option<&Path>) -> Result<Self> {
        layout.ensure_safe_kills()?;
        let account = Account::read(option_file)?;
        let path = layout.socket().context("the server has no Unix socket")?;
        let socket = UnixStream::connect(path).context("the server's Unix socket is closed")?;
        // Under socket activation, it is the server's parent that listens.
        let peer = getsockopt(&socket, PeerCredentials)?.pid() as u32;
        ensure!(
            peer == layout.server || Some(peer) == task::parent(layout.server),
            "another process listens on the server's Unix socket"
        );
        let mut connection = Connection::new(socket)?;
        let greeting = connection.greeting().context("the server takes no connection")?;
        if let Err(error) = connection.log_in(&greeting, &account) {
            bail!("the daemon cannot log in ({error:#}); {REMEDY}");
        }
        ensure!(
            connection.query("SHOW GRANTS")?.iter().any(|grant| allows_kills(grant)),
            "the account {:?} may not kill others' statements; {REMEDY}",
            account.user
        );
        // The longest that the server allows. It may be idle for that long before it is needed.
        connection.query("SET SESSION wait_timeout = 31536000")?;
        connection.stop_waiting()?;
        let thread = layout.thread_of(greeting.connection_id().into());
        let thread = thread.context("the daemon's session is not among the server's threads")?;
        Ok(Self { connection, thread, unanswered: VecDeque::new() })
    }

    /// Each comes with the PID of its thread.
    pub fn kill(&mut self, victims: &[(u32, Victim)]) -> Result<()> {
        self.unanswered.extend(victims.iter().map(|&(pid, _)| pid));
        self.connection.start(victims.iter().map(|(_, victim)| match victim {
            Victim::Statement(id) => format!("KILL QUERY ID {id}"),
            Victim::Connection(id) => format!("KILL QUERY {id}"),
        }))
    }

    /// The PID of a thread whose kill has been answered. An error for an answer only means that
    /// its statement had ended by itself.
    pub fn take_answer(&mut self) -> Result<Option<u32>> {
        Ok(self.connection.next_packet()?.and_then(|_| self.unanswered.pop_front()))
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered.len()
    }
}

fn allows_kills(grant: &str) -> bool {
    grant
        .split_once(" ON *.* TO ")
        .is_some_and(|(granted, _)| PRIVILEGES.iter().any(|privilege| granted.contains(privilege)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_global_privilege_allows_kills() {
        assert!(allows_kills("GRANT PROCESS, CONNECTION ADMIN ON *.* TO `gate`@`localhost`"));
        assert!(!allows_kills("GRANT ALL PRIVILEGES ON `shop`.* TO `gate`@`localhost`"));
        assert!(!allows_kills("GRANT USAGE ON *.* TO `SUPER`@`localhost`"));
    }
}
