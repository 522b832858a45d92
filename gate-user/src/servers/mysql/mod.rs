//! MySQL and MariaDB: one thread for each connection.

mod account;
mod admin;
mod connection;
mod gauge;
mod memory;
mod sql;
mod views;

use gate_common::task::Serves;

pub use self::{
    admin::{Admin, Victim},
    memory::{Glance, Layout},
};
use super::{Kind, Member, PLAIN, Role};
use crate::kernel::task;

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
