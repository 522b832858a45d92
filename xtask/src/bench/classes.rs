//! Who waits: priorities, valves and elastic work.

use super::Case;

pub fn cases() -> Vec<Case> {
    Vec::new()
}
