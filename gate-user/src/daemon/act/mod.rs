//! Carries out what `admission` has decided.

pub mod cancels;
pub mod guardian;
pub mod headroom;
pub mod killer;
pub mod parked;
pub mod probe;
pub mod quotas;
pub mod refuser;
pub mod statements;
pub mod sweep;
pub mod tagger;
pub mod weigher;

use gate_common::{slots::Lane, table::Table};

use crate::admission::Plan;

/// Tells the kernel side what it is to decide alone.
pub fn publish(plan: &Plan, table: &Table) {
    table.set_stance(plan.stance);
    table.set_pacing(plan.pacing);
    table.rejects().set(&plan.rejects);
    Lane::ALL.into_iter().zip(plan.widths).for_each(|(lane, it)| table.slots(lane).set_width(it));
}
