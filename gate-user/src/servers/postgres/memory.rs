//! What a backend's own variables tell: its statement, its application, and whether it has written.

use anyhow::{Context, Result, ensure};
use gate_common::{
    shape::MAX_LENGTH,
    statements::{Globals, NAME_LENGTH},
};

use crate::kernel::{memory, symbols::Symbols};

/// Each of the gate's programs, and the function that it probes.
const PROBES: [(&str, &str); 2] =
    [("report_activity", "pgstat_report_activity"), ("poked", "procsignal_sigusr1_handler")];
const VARIABLES: [&str; 8] = [
    "PgStartTime",
    "MyStartTimestamp",
    "MyProcPort",
    "am_walsender",
    "application_name",
    "ActivePortal",
    "debug_query_string",
    "XactLastRecEnd",
];
/// It returns the transaction's id, which is not exported itself.
const TRANSACTION_ID: &str = "GetTopTransactionIdIfAny";

/// Where one running server has its variables. PostgreSQL 13 to 18 export the same ones.
pub struct Layout {
    /// What lies at `server_start`.
    started: u64,
    server_start: u64,
    backend_start: u64,
    client_port: u64,
    is_walsender: u64,
    application: u64,
    active_portal: u64,
    query: u64,
    written: u64,
    /// Each program, and where in the server's file it goes.
    pub probes: Vec<(&'static str, u64)>,
}

/// A backend at one moment.
#[derive(Clone, Copy)]
pub struct Glance {
    /// With the PID, this names a backend for good.
    pub born: u64,
    pub has_written: bool,
    application: u64,
    query: u64,
}

impl Layout {
    pub fn of(postmaster: u32) -> Result<Self> {
        let names = [&VARIABLES[..], &PROBES.map(|(_, function)| function), &[TRANSACTION_ID]];
        let symbols = Symbols::read(postmaster, &names.concat())?;
        let address = |name| anyhow::Ok(symbols.get(name)?.address);
        let probes = PROBES.iter().map(|&(program, function)| {
            anyhow::Ok((
                program,
                symbols.get(function)?.file_offset.context("a function has no code")?,
            ))
        });
        let server_start = address("PgStartTime")?;
        let [started] = memory::words(postmaster, [server_start])
            .context("the server's memory cannot be read")?;
        ensure!(started != 0, "the server is still starting");
        Ok(Self {
            started,
            server_start,
            backend_start: address("MyStartTimestamp")?,
            client_port: address("MyProcPort")?,
            is_walsender: address("am_walsender")?,
            application: address("application_name")?,
            active_portal: address("ActivePortal")?,
            query: address("debug_query_string")?,
            // The end of its WAL is as safe a sign, but a read that prunes a page moves that too.
            written: symbols.get(TRANSACTION_ID)?.returns.unwrap_or(address("XactLastRecEnd")?),
            probes: probes.collect::<Result<_>>()?,
        })
    }

    pub fn publish(&self, globals: &Globals) {
        globals.started.set(self.started);
        globals.server_start.set(self.server_start);
        globals.backend_start.set(self.backend_start);
        globals.client_port.set(self.client_port);
        globals.is_walsender.set(self.is_walsender);
        globals.application.set(self.application);
        globals.active_portal.set(self.active_portal);
        globals.written.set(self.written);
    }

    /// None for a process that has ended, or is not this server's.
    pub fn glance(&self, pid: u32) -> Option<Glance> {
        let addresses =
            [self.server_start, self.backend_start, self.written, self.application, self.query];
        let [started, born, written, application, query] = memory::words(pid, addresses)?;
        let glance = Glance { born, has_written: written != 0, application, query };
        (started == self.started).then_some(glance)
    }
}

impl Glance {
    pub fn has_statement(&self) -> bool {
        self.query != 0
    }

    pub fn application(&self, pid: u32) -> Vec<u8> {
        memory::string(pid, self.application, NAME_LENGTH - 1).unwrap_or_default()
    }

    /// The backend runs on, so these bytes can be anything until they are confirmed.
    pub fn statement(&self, pid: u32) -> Option<Vec<u8>> {
        memory::string(pid, self.query, MAX_LENGTH)
    }

    /// Whether this is still the statement, and so was not read while it changed. Half of one and
    /// half of another could put a value where a name belongs.
    pub fn confirms(&self, layout: &Layout, pid: u32, statement: &[u8]) -> bool {
        memory::words(pid, [layout.query]) == Some([self.query])
            && self.statement(pid).is_some_and(|again| again == statement)
    }
}
