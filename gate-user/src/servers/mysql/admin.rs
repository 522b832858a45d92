//! The daemon's one connection to the server, over its Unix socket. After the login it only kills.
//!
//! Kills are sent without waiting for their answers, to a peer whose PID has been checked. Client
//! libraries offer neither.

use std::{
    collections::VecDeque,
    fs,
    io::{ErrorKind, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    errno::Errno,
    sys::socket::{MsgFlags, getsockopt, recv, sockopt::PeerCredentials},
};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use super::Layout;
use crate::kernel::task;

/// A server that is overloaded is slow to greet.
const TIMEOUT: Duration = Duration::from_secs(5);

const OK: u8 = 0x00;
const EOF: u8 = 0xfe;
const ERR: u8 = 0xff;
const COM_QUIT: u8 = 0x01;
const COM_QUERY: u8 = 0x03;

/// The protocol of 4.1, its way to send a password, and authentication plugins.
const CAPABILITIES: u32 = 1 << 9 | 1 << 15 | 1 << 19;
const MAX_PACKET: u32 = 1 << 16;
const UTF8MB4: u8 = 45;
const NATIVE_PASSWORD: &[u8] = b"mysql_native_password";
const SHA2_PASSWORD: &[u8] = b"caching_sha2_password";
/// What that plugin says: the password is known from its cache, or it must be sent.
const MORE_DATA: u8 = 0x01;
const IS_CACHED: u8 = 0x03;
const SEND_PASSWORD: u8 = 0x04;
const SALT_LENGTH: usize = 20;

/// Each of these lets an account kill other accounts' statements.
const PRIVILEGES: [&str; 4] = ["ALL PRIVILEGES", "CONNECTION ADMIN", "CONNECTION_ADMIN", "SUPER"];
const REMEDY: &str = "set `option_file` to a file with the user and password of an account that has CONNECTION ADMIN";

/// It has no `Debug`, so that the password cannot reach a log.
struct Account {
    user: String,
    password: String,
}

impl Account {
    /// Without a file it is `root`, whom Debian's and Ubuntu's servers know by the socket's peer.
    fn from_options(options: &str) -> Self {
        let mut account = Self { user: "root".into(), password: String::new() };
        let mut is_for_clients = false;
        for line in options.trim_start_matches('\u{feff}').lines().map(str::trim) {
            if line.starts_with('[') {
                is_for_clients = line.starts_with("[client]");
            }
            let Some((key, value)) = line.split_once('=').filter(|_| is_for_clients) else {
                continue;
            };
            let value = value.trim();
            let quoted = |quote| Some(value.strip_prefix(quote)?.rsplit_once(quote)?.0);
            let bare = value.split('#').next().unwrap_or_default().trim_end();
            let value = quoted('"').or(quoted('\'')).unwrap_or(bare).into();
            match key.trim_end() {
                "user" => account.user = value,
                "password" => account.password = value,
                _ => {}
            }
        }
        account
    }

    /// To a plugin's name and its salt.
    fn answer(&self, switch: &[u8]) -> Result<Vec<u8>> {
        if switch.starts_with(SHA2_PASSWORD) {
            // A proof that fails makes the server ask for the password itself.
            return Ok(vec![0; if self.password.is_empty() { 1 } else { SHA256.output_len() }]);
        }
        let salt = switch.strip_prefix(NATIVE_PASSWORD).and_then(|it| it.get(1..=SALT_LENGTH));
        Ok(self.proof(salt.context("the account's way to log in is not known")?))
    }

    fn proof(&self, salt: &[u8]) -> Vec<u8> {
        if self.password.is_empty() {
            return Vec::new();
        }
        let sha1 = |bytes: &[u8]| digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes).as_ref().to_vec();
        let hash = sha1(self.password.as_bytes());
        let mask = sha1(&[salt, &sha1(&hash)].concat());
        hash.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
    }
}

/// What a kill names.
#[derive(Clone, Copy)]
pub enum Victim {
    /// The server gives no id twice.
    Statement(u64),
    Connection(u64),
}

pub struct Admin {
    socket: UnixStream,
    /// The number of the last packet that came.
    sequence: u8,
    /// The PIDs of the threads that kills are on their way to, the oldest first.
    unanswered: VecDeque<u32>,
    /// The start of an answer.
    received: Vec<u8>,
}

impl Admin {
    /// Its error says what is missing.
    pub fn connect(layout: &Layout, option_file: Option<&Path>) -> Result<Self> {
        layout.ensure_safe_kills()?;
        let options = option_file.map(|path| {
            fs::read_to_string(path).with_context(|| format!("{} cannot be read", path.display()))
        });
        let account = Account::from_options(&options.transpose()?.unwrap_or_default());
        let path = layout.socket().context("the server has no Unix socket")?;
        let socket = UnixStream::connect(path).context("the server's Unix socket is closed")?;
        // Under socket activation, it is the server's parent that listens.
        let peer = getsockopt(&socket, PeerCredentials)?.pid() as u32;
        ensure!(
            peer == layout.server || Some(peer) == task::parent(layout.server),
            "another process listens on the server's Unix socket"
        );
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let mut admin =
            Self { socket, sequence: 0, unanswered: VecDeque::new(), received: Vec::new() };
        let greeting = admin.receive().context("the server takes no connection")?;
        if let Err(error) = admin.log_in(&account, &greeting) {
            bail!("the daemon cannot log in ({error:#}); {REMEDY}");
        }
        ensure!(
            admin.query("SHOW GRANTS")?.iter().any(|grant| allows_kills(grant)),
            "the account {:?} may not kill others' statements; {REMEDY}",
            account.user
        );
        // The longest that the server allows. It may be idle for that long before it is needed.
        admin.query("SET SESSION wait_timeout = 31536000")?;
        Ok(admin)
    }

    fn log_in(&mut self, account: &Account, greeting: &[u8]) -> Result<()> {
        // The salt comes in two parts, at fixed distances from the end of the server's version.
        let rest = greeting.splitn(2, |&byte| byte == 0).nth(1).unwrap_or_default();
        let salt = rest.get(4..12).zip(rest.get(31..43)).context("its greeting is too short")?;
        let proof = account.proof(&[salt.0, salt.1].concat());
        let head =
            [&CAPABILITIES.to_le_bytes()[..], &MAX_PACKET.to_le_bytes(), &[UTF8MB4], &[0; 23]];
        let names =
            [account.user.as_bytes(), &[0, proof.len() as u8], &proof, NATIVE_PASSWORD, &[0]];
        self.send(&packet(1, &[head.concat(), names.concat()].concat()))?;
        // A switch of plugins, a round of its own, and the verdict.
        for _ in 0..3 {
            let reply = match &*self.receive()? {
                [OK, ..] => return Ok(()),
                [EOF, switch @ ..] => account.answer(switch)?,
                [MORE_DATA, IS_CACHED] => continue,
                // It goes no further than the server, whose PID has been checked.
                [MORE_DATA, SEND_PASSWORD] => [account.password.as_bytes(), &[0]].concat(),
                _ => break,
            };
            self.send(&packet(self.sequence.wrapping_add(1), &reply))?;
        }
        bail!("its answer is not understood")
    }

    /// The rows as they are sent, each value behind its length.
    fn query(&mut self, sql: &str) -> Result<Vec<String>> {
        self.send(&request(sql))?;
        let mut rows = Vec::new();
        let mut parts_left = if self.receive()?.first() == Some(&OK) { 0 } else { 2 };
        while parts_left > 0 {
            match &*self.receive()? {
                [EOF, _, _, _, _] => parts_left -= 1,
                row if parts_left == 1 => rows.push(String::from_utf8_lossy(row).into_owned()),
                _column => {}
            }
        }
        Ok(rows)
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket.write_all(bytes).context("the server has closed the daemon's connection")
    }

    /// An error from the server becomes the error.
    fn receive(&mut self) -> Result<Vec<u8>> {
        let mut read = |length| {
            let mut bytes = vec![0; length];
            match self.socket.read_exact(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("it does not answer"),
                result => Ok(result.map(|()| bytes)?),
            }
        };
        let head = read(4)?;
        let body = read(body_length(&head).unwrap_or_default())?;
        self.sequence = head[3];
        if let [ERR, _, _, message @ ..] = &*body {
            let text = if let [b'#', _, _, _, _, _, text @ ..] = message { text } else { message };
            bail!("{}", String::from_utf8_lossy(text));
        }
        Ok(body)
    }

    /// The PIDs of the threads whose kills have been answered since the last call. An error among
    /// the answers only means that a statement had ended by itself.
    pub fn take_answers(&mut self) -> Result<Vec<u32>> {
        let mut bytes = [0; 4096];
        match recv(self.socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            Ok(length @ 1..) => self.received.extend(&bytes[..length]),
            _ => bail!("the server has closed the daemon's connection"),
        }
        let mut answered = Vec::new();
        while let Some(length) = body_length(&self.received).map(|length| length + 4)
            && length <= self.received.len()
        {
            self.received.drain(..length);
            answered.extend(self.unanswered.pop_front());
        }
        Ok(answered)
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered.len()
    }

    /// Each comes with the PID of its thread.
    pub fn kill(&mut self, victims: &[(u32, Victim)]) -> Result<()> {
        self.unanswered.extend(victims.iter().map(|&(pid, _)| pid));
        let requests = victims.iter().flat_map(|(_, victim)| match victim {
            Victim::Statement(id) => request(&format!("KILL QUERY ID {id}")),
            Victim::Connection(id) => request(&format!("KILL QUERY {id}")),
        });
        self.send(&Vec::from_iter(requests))
    }
}

impl Drop for Admin {
    /// Without a goodbye, the server logs an aborted connection.
    fn drop(&mut self) {
        let _ = self.send(&packet(0, &[COM_QUIT]));
    }
}

fn allows_kills(grant: &str) -> bool {
    grant
        .split_once(" ON *.* TO ")
        .is_some_and(|(granted, _)| PRIVILEGES.iter().any(|privilege| granted.contains(privilege)))
}

fn packet(sequence: u8, body: &[u8]) -> Vec<u8> {
    let [low, middle, high, ..] = body.len().to_le_bytes();
    [&[low, middle, high, sequence], body].concat()
}

fn request(sql: &str) -> Vec<u8> {
    packet(0, &[&[COM_QUERY], sql.as_bytes()].concat())
}

fn body_length(packet: &[u8]) -> Option<usize> {
    let &[low, middle, high, _] = packet.first_chunk()?;
    Some(u32::from_le_bytes([low, middle, high, 0]) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clients_group_of_an_option_file_counts() {
        for (options, user, password) in [
            ("", "root", ""),
            ("\u{feff}[client]\r\nuser=gate\r\n", "gate", ""),
            ("[mysqld]\nuser = mysql\n[client]\npassword=a=b # why\n#user=c", "root", "a=b"),
            ("[client]\n user = 'gate'\npassword = \"a#b\"\n[mysql]\nuser=c", "gate", "a#b"),
        ] {
            let account = Account::from_options(options);
            assert_eq!((&*account.user, &*account.password), (user, password));
        }
    }

    #[test]
    fn only_a_global_privilege_allows_kills() {
        assert!(allows_kills("GRANT PROCESS, CONNECTION ADMIN ON *.* TO `gate`@`localhost`"));
        assert!(!allows_kills("GRANT ALL PRIVILEGES ON `shop`.* TO `gate`@`localhost`"));
        assert!(!allows_kills("GRANT USAGE ON *.* TO `SUPER`@`localhost`"));
    }
}
