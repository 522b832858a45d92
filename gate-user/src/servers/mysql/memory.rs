//! What a thread's session tells: whose it is, and which statement it runs.
//!
//! The servers export small functions for their plugins, each of which returns one field of a
//! session. They are never called. Their code shows where the fields lie.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use gate_common::shape::{Kind, MAX_LENGTH, Statement};
use procfs::process::Process;

use super::{
    sql,
    views::{Files, Views},
};
use crate::{
    activity::Client,
    kernel::{
        accessor::{self, Base, Field},
        memory::{self, Threads},
        symbols::Symbols,
    },
};

const SOCKET: &str = "mysqld_unix_port";
const CONNECTION_ID: &str = "thd_get_thread_id";
/// `sp_instr_hpop::execute` and `sp_instr_cpop::execute`, which both use the running routine.
const ROUTINE: [&str; 2] =
    ["_ZN13sp_instr_hpop7executeEP3THDPj", "_ZN13sp_instr_cpop7executeEP3THDPj"];
/// Only MariaDB exports it.
const QUERY_ID: &str = "thd_query_id";

/// The names by which the two differ.
struct Names {
    /// Zero if each connection has a thread.
    thread_handling: &'static str,
    session: &'static str,
    query: &'static str,
    database: &'static str,
    account: &'static str,
    user: &'static str,
    address: &'static str,
    /// It reads the name of the session's stage.
    stage: &'static str,
}

const MARIADB: Names = Names {
    thread_handling: "thread_handling",
    session: "_current_thd",
    query: "thd_query_string",
    database: "thd_current_db",
    account: "thd_user_name",
    user: "thd_user_name",
    address: "thd_client_ip",
    stage: "set_thd_stage_info",
};

const MYSQL: Names = Names {
    thread_handling: "_ZN26Connection_handler_manager15thread_handlingE",
    session: "current_thd",
    query: "_Z16thd_query_unsafeP3THD",
    database: "_Z20thd_binlog_filter_okPK3THD",
    account: "_Z24thd_get_security_contextP3THDPP16Security_context",
    user: "_ZNK16Security_context4userEv",
    address: "_ZNK16Security_context2ipEv",
    stage: "_ZNK3THD9proc_infoERK16System_variables",
};

pub const THREAD_POOL: &str =
    "the server has a thread pool, where a thread's work is no one connection's";

/// MariaDB allows 128 characters for a user, of up to three bytes each.
const MAX_NAME: usize = 384;
const MAX_PATH: usize = 108;
/// The user of the server's own sessions, such as a replica's appliers.
const SYSTEM_USER: &[u8] = b"system user";
/// The stages in which a read has its plan, as `SHOW PROCESSLIST` names them.
const RUNNING: [&[u8]; 3] = [b"Sending data", b"Creating sort index", b"executing"];
const MAX_STAGE: usize = 24;
/// So many bytes before a statement are searched for the end of an earlier one.
const LOOK_BEHIND: usize = 64;

/// Where one running server has its sessions' fields.
#[derive(Clone)]
pub struct Layout {
    pub server: u32,
    threads: Threads,
    socket: u64,
    views: Arc<Mutex<Views>>,
    /// Among a thread's variables.
    session: i64,
    // In a session.
    connection_id: i64,
    query: i64,
    query_id: Option<i64>,
    routine: i64,
    stage: Option<i64>,
    database: i64,
    account: i64,
    // In an account.
    user: i64,
    address: i64,
}

/// A session at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Glance {
    pub connection_id: u64,
    /// MariaDB's number for the statement. Zero on MySQL.
    pub query_id: u64,
    /// The statement is a step of a procedure, a function or a trigger.
    pub is_in_routine: bool,
    session: u64,
    query: u64,
    length: u64,
}

fn symbols(server: u32) -> Result<(Symbols, Names)> {
    let all = [MARIADB, MYSQL].map(|it| {
        [it.thread_handling, it.session, it.query, it.database, it.account, it.user, it.address]
    });
    let names = [
        all.as_flattened(),
        &ROUTINE,
        &[SOCKET, CONNECTION_ID, QUERY_ID, MARIADB.stage, MYSQL.stage],
    ];
    let symbols = Symbols::read(server, &names.concat())?;
    let names = if symbols.get(QUERY_ID).is_ok() { MARIADB } else { MYSQL };
    Ok((symbols, names))
}

fn shares_threads(server: u32, symbols: &Symbols, names: &Names) -> Result<bool> {
    let [handling] = memory::words(server, [symbols.get(names.thread_handling)?.address])
        .context("the server's memory cannot be read")?;
    Ok(handling as u32 != 0)
}

/// False also if that cannot be told.
pub fn has_thread_pool(server: u32) -> bool {
    symbols(server).and_then(|(all, names)| shares_threads(server, &all, &names)).unwrap_or(false)
}

impl Layout {
    pub fn of(server: u32) -> Result<Self> {
        let (symbols, names) = symbols(server)?;
        ensure!(!shares_threads(server, &symbols, &names)?, THREAD_POOL);
        ensure!(cfg!(target_arch = "x86_64"), "its sessions can be read only on x86-64");
        let field_of = |name, base| {
            let field = accessor::field(symbols.code(name)?, base);
            field.with_context(|| format!("the server's {name} is not understood"))
        };
        let offset = |name| anyhow::Ok(field_of(name, Base::FirstArgument)?.offset);
        let in_account = |name| {
            let Field { offset, inner } = field_of(name, Base::FirstArgument)?;
            anyhow::Ok(inner.unwrap_or(offset))
        };
        let [routine, again] = ROUTINE.map(|name| field_of(name, Base::SecondArgument));
        let routine = routine?.offset;
        ensure!(routine == again?.offset, "the server's stored routines are not understood");
        let files = if symbols.get(QUERY_ID).is_ok() { Files::Frm } else { Files::Ibd };
        Ok(Self {
            server,
            threads: Threads::of(server).context("the server's threads are not glibc's")?,
            socket: symbols.get(SOCKET)?.address,
            // The server works in its data directory.
            views: Arc::new(Views::new(format!("/proc/{server}/cwd").into(), files).into()),
            session: match symbols.get(names.session)?.thread_offset {
                Some(offset) => offset,
                None => field_of(names.session, Base::Thread)?.offset,
            },
            connection_id: offset(CONNECTION_ID)?,
            query: offset(names.query)?,
            query_id: symbols.get(QUERY_ID).is_ok().then(|| offset(QUERY_ID)).transpose()?,
            routine,
            stage: symbols.code(names.stage).ok().and_then(accessor::first_pointer),
            database: offset(names.database)?,
            account: offset(names.account)?,
            user: in_account(names.user)?,
            address: in_account(names.address)?,
        })
    }

    pub fn ensure_safe_kills(&self) -> Result<()> {
        ensure!(self.stage.is_some(), "it cannot be seen when the server has planned a read");
        Ok(())
    }

    /// Whether a kill can name the very statement. MySQL's names only its connection.
    pub fn has_query_ids(&self) -> bool {
        self.query_id.is_some()
    }

    /// Whether this statement has been planned, and runs. MariaDB can answer wrongly, with no error,
    /// if a kill comes any sooner.
    pub fn is_running(&self, glance: &Glance, statement: &[u8]) -> bool {
        let stage = || {
            let [name] = self.fields(glance.session, [self.stage?])?;
            memory::string(self.server, name, MAX_STAGE)
        };
        stage().is_some_and(|stage| RUNNING.contains(&&*stage)) && self.confirms(glance, statement)
    }

    /// The server's Unix socket, by a path that holds in the daemon's mount namespace.
    pub fn socket(&self) -> Option<PathBuf> {
        let [path] = memory::words(self.server, [self.socket])?;
        let path = String::from_utf8(memory::string(self.server, path, MAX_PATH)?).ok()?;
        let start = if path.starts_with('/') { "root" } else { "cwd/" };
        (!path.is_empty()).then(|| format!("/proc/{}/{start}{path}", self.server).into())
    }

    /// None for a thread that has no session, or is not this server's.
    pub fn glance(&self, pid: u32) -> Option<Glance> {
        self.glance_at(self.threads.variable(pid, self.session).filter(|&it| it != 0)?)
    }

    /// The PID of the thread that serves a connection.
    pub fn thread_of(&self, connection_id: u64) -> Option<u32> {
        let threads = Process::new(self.server as i32).ok()?.tasks().ok()?;
        let mut pids = threads.flatten().map(|thread| thread.tid as u32);
        pids.find(|&pid| self.glance(pid).is_some_and(|it| it.connection_id == connection_id))
    }

    fn glance_at(&self, session: u64) -> Option<Glance> {
        let query_id = self.query_id.unwrap_or_default();
        let offsets = [query_id, self.connection_id, self.query, self.query + 8, self.routine];
        let [query_id, connection_id, query, length, routine] =
            memory::words(self.server, offsets.map(|it| session.wrapping_add_signed(it)))?;
        Some(Glance {
            connection_id: u64::from(connection_id as u32),
            query_id: if self.query_id.is_some() { query_id } else { 0 },
            is_in_routine: routine != 0,
            session,
            query,
            length,
        })
    }

    /// None for one of the server's own sessions, and for one that is logging in or out.
    pub fn client(&self, glance: &Glance) -> Option<Client> {
        let pointers = || {
            let in_session = [self.account, self.database, self.connection_id];
            let [account, database, id] = self.fields(glance.session, in_session)?;
            let [user, address] = self.fields(account, [self.user, self.address])?;
            (u64::from(id as u32) == glance.connection_id).then_some([user, database, address])
        };
        let before = pointers()?;
        let [user, database, address] =
            before.map(|it| memory::string(self.server, it, MAX_NAME).unwrap_or_default());
        // A name that was freed meanwhile could have become anything.
        if user.is_empty() || user == SYSTEM_USER || pointers() != Some(before) {
            return None;
        }
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Some(Client {
            user: text(&user),
            database: text(&database),
            application: String::new(),
            address: text(&address).parse().ok(),
        })
    }

    fn fields<const N: usize>(&self, of: u64, offsets: [i64; N]) -> Option<[u64; N]> {
        memory::words(self.server, offsets.map(|it| of.wrapping_add_signed(it)))
    }

    /// The thread runs on, so these bytes can be anything until they are confirmed.
    pub fn statement(&self, glance: &Glance) -> Option<Vec<u8>> {
        memory::bytes(self.server, glance.query, (glance.length as usize).min(MAX_LENGTH))
    }

    /// Whether this is still the statement, and so was not read while it changed.
    pub fn confirms(&self, glance: &Glance, statement: &[u8]) -> bool {
        // A new text's address is stored before its length is.
        matches!(self.byte_after(glance), Some(0 | b';'))
            && self.statement(glance).is_some_and(|again| again == statement)
            && self.glance_at(glance.session) == Some(*glance)
    }

    /// It is a [`Kind::Read`] only if a kill can do it no harm, and otherwise exempt.
    pub fn parse(&self, glance: &Glance, text: &[u8]) -> Statement {
        let (statement, tables) = sql::read(text);
        let are_tables = |tables: Vec<sql::Table>| {
            let [name] = self.fields(glance.session, [self.database]).unwrap_or_default();
            let usual = memory::string(self.server, name, MAX_NAME).unwrap_or_default();
            let mut views = self.views.lock().unwrap();
            tables.iter().all(|(schema, name)| views.is_table(schema.unwrap_or(&usual), name))
        };
        let is_killable = tables.is_some_and(are_tables)
            && self.is_alone(glance)
            && self.glance_at(glance.session) == Some(*glance);
        Statement { kind: if is_killable { Kind::Read } else { Kind::Exempt }, ..statement }
    }

    /// Whether the statement is all that its request asked for. The server runs a request of several
    /// piece by piece, and leaves each piece where it lies.
    fn is_alone(&self, glance: &Glance) -> bool {
        let start = glance.query.wrapping_sub(LOOK_BEHIND as u64);
        let before = memory::bytes(self.server, start, LOOK_BEHIND).unwrap_or_default();
        !glance.is_in_routine
            && self.byte_after(glance) == Some(0)
            && before.trim_ascii_end().last().is_some_and(|&byte| byte != b';')
    }

    fn byte_after(&self, glance: &Glance) -> Option<u8> {
        memory::bytes(self.server, glance.query.checked_add(glance.length)?, 1)?.pop()
    }
}

impl Glance {
    pub fn has_statement(&self) -> bool {
        self.query != 0 && self.length != 0
    }
}
