//! MySQL and MariaDB: one thread for each connection.

mod gauge;
mod memory;
pub mod sql;

use gate_common::task::Serves;

pub use self::memory::{Glance, Layout};
use super::{Kind, Member, PLAIN, Role};
use crate::kernel::task;

/// MySQL's kill names only a connection, and could hit its next statement. MariaDB's can name a
/// statement, but one that comes while it is planned can give a wrong answer, or crash the server.
pub const UNREFUSABLE: &str = "a kill is not safe on this kind of server";

pub(super) const KIND: Kind = Kind {
    names: &["mariadbd", "mysqld"],
    role: Some(role),
    shares_tasks: |server| memory::has_thread_pool(server).then_some(memory::THREAD_POOL),
    gauge: Some(gauge::open),
    ..PLAIN
};

/// Threads have no titles. One that serves a Unix socket is never seen to answer, but between its
/// statements it waits on that socket.
fn role(member: Member) -> Option<Role> {
    match member.serves {
        _ if member.pid == member.server => Some(Role::Own),
        Serves::Replica => Some(Role::Own),
        Serves::Client => Some(Role::Backend),
        Serves::Nobody => task::waits_on_unix_socket(member.pid).then_some(Role::Backend),
    }
}
