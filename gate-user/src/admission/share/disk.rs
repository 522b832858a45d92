//! Shares a full disk as the CPUs are shared, by charging each statement its part of the disk's time.

use std::collections::HashMap;

use super::{Statement, Usage};
use crate::admission::Load;

/// Puts the disk's time in the place of CPU time. A disk serves its queue in turn, so each statement
/// that `is_reading` has an equal part of it. Gives the number of those that want it.
pub fn charge_disk(
    statements: &mut [Statement],
    usage: &mut [Usage],
    disk: &Load,
    is_reading: impl Fn(u32) -> bool,
) -> u32 {
    let (mut readers, mut all) = (HashMap::<_, u32>::new(), 0);
    for statement in statements {
        statement.tasks = is_reading(statement.pid).into();
        statement.cpu = statement.age.div_f64(disk.stretch());
        *readers.entry(statement.key).or_default() += statement.tasks;
        all += statement.tasks;
    }
    for usage in usage {
        usage.cpu = disk.ran * readers.get(&Some(usage.key)).copied().unwrap_or(0) / all.max(1);
    }
    all.max(disk.runnable() as u32)
}
