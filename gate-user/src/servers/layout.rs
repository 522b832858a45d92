//! Reads what a server's backends are running, whichever server it is.

use anyhow::{Result, bail};
use gate_common::{shape::Statement, wire::Protocol};

use super::{
    mysql,
    postgres::{self, Title},
};
use crate::{activity::Client, kernel::task};

pub enum Layout {
    Postgres(postgres::Layout),
    Mysql(mysql::Layout),
}

/// A backend at one moment.
#[derive(Clone, Copy)]
pub struct Glance<'l> {
    /// With the PID, this names a connection for good.
    pub born: u64,
    /// It has written, or may have.
    pub has_written: bool,
    pid: u32,
    of: Of<'l>,
}

#[derive(Clone, Copy)]
enum Of<'l> {
    Postgres(&'l postgres::Layout, postgres::Glance),
    Mysql(&'l mysql::Layout, mysql::Glance),
}

impl Layout {
    pub fn exists_for(protocol: Protocol) -> bool {
        matches!(protocol, Protocol::Postgres | Protocol::Mysql)
    }

    pub fn of(protocol: Protocol, server: u32) -> Result<Self> {
        Ok(match protocol {
            Protocol::Postgres => Self::Postgres(postgres::Layout::of(server)?),
            Protocol::Mysql => Self::Mysql(mysql::Layout::of(server)?),
            _ => bail!("{} has no SQL", protocol.facts().name),
        })
    }

    /// Whether a backend is a thread. It then serves one connection after another, each of which
    /// may change its user and database, and only a glance tells whether it has one.
    pub fn is_threaded(&self) -> bool {
        matches!(self, Self::Mysql(_))
    }

    /// None for a task that has ended, or is not this server's.
    pub fn glance(&self, pid: u32) -> Option<Glance<'_>> {
        Some(match self {
            Self::Postgres(layout) => {
                let it = layout.glance(pid)?;
                let of = Of::Postgres(layout, it);
                Glance { born: it.born, has_written: it.has_written, pid, of }
            }
            Self::Mysql(layout) => {
                let it = layout.glance(pid)?;
                let of = Of::Mysql(layout, it);
                Glance { born: it.connection_id, has_written: it.is_in_routine, pid, of }
            }
        })
    }
}

impl Glance<'_> {
    /// Without its application. None unless it serves a client.
    pub fn client(&self) -> Option<Client> {
        match self.of {
            Of::Postgres(..) => {
                let title = task::title(self.pid)?;
                let Title::Backend(session) = Title::parse(&title)? else { return None };
                let (user, database) = (session.user.into(), session.database.into());
                Some(Client { user, database, address: session.address, ..Client::default() })
            }
            Of::Mysql(layout, glance) => layout.client(&glance),
        }
    }

    pub fn application(&self) -> Vec<u8> {
        match self.of {
            Of::Postgres(_, glance) => glance.application(self.pid),
            Of::Mysql(..) => Vec::new(),
        }
    }

    pub fn has_statement(&self) -> bool {
        match self.of {
            Of::Postgres(_, glance) => glance.has_statement(),
            Of::Mysql(_, glance) => glance.has_statement(),
        }
    }

    /// The backend runs on, so these bytes can be anything until they are confirmed.
    pub fn statement(&self) -> Option<Vec<u8>> {
        match self.of {
            Of::Postgres(_, glance) => glance.statement(self.pid),
            Of::Mysql(layout, glance) => layout.statement(&glance),
        }
    }

    pub fn parse(&self, statement: &[u8]) -> Statement {
        match self.of {
            Of::Postgres(..) => Statement::read(statement),
            Of::Mysql(layout, glance) => layout.parse(&glance, statement),
        }
    }

    pub fn confirms(&self, statement: &[u8]) -> bool {
        match self.of {
            Of::Postgres(layout, glance) => glance.confirms(layout, self.pid, statement),
            Of::Mysql(layout, glance) => layout.confirms(&glance, statement),
        }
    }
}
