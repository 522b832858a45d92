//! PostgreSQL: one process for each connection, whose title tells what it is.

mod gauge;
mod locks;
mod memory;
mod title;
mod waits;

pub use self::{
    memory::{Glance, Layout},
    title::{Session, Title},
    waits::WaitEvents,
};
use super::{Kind, Member, Role};
use crate::{admission::Sleep, kernel::task};

pub(super) const KIND: Kind = Kind {
    names: &["postgres", "postmaster"],
    single_threaded: false,
    cancels_by_signal: true,
    role: Some(role),
    shares_tasks: |_| None,
    gauge: Some(gauge::open),
    why_asleep,
};

fn role(member: Member) -> Option<Role> {
    if task::parent(member.pid)? != member.server {
        // After a restart, it may be a backend of a server that has not been found yet.
        return task::stat(member.server).filter(|it| it.state != 'Z').map(|_| Role::Own);
    }
    Some(match Title::parse(&task::title(member.pid)?)? {
        Title::Own => Role::Own,
        Title::Worker { leader } => Role::Worker { leader },
        Title::Backend(_) => Role::Backend,
    })
}

/// With `update_process_title` off a title tells of no activity, and any sleep may be for a lock.
fn why_asleep(pid: u32) -> Sleep {
    let title = task::title(pid).unwrap_or_default();
    match Title::parse(&title) {
        Some(Title::Backend(it)) if it.activity.starts_with("idle") => Sleep::Idle,
        Some(Title::Backend(Session { activity, .. }))
            if !activity.is_empty() && !activity.ends_with("waiting") =>
        {
            Sleep::Other
        }
        _ => Sleep::Lock,
    }
}
