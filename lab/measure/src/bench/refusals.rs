//! Overload on pooled connections, with a gate that may refuse statements.

mod calm;
mod culprit;
mod surplus;

use anyhow::Result;
use lab::Lab;

use super::{Bench, Case};
use crate::bad_query::SETTING;

pub fn cases() -> Vec<Case> {
    [surplus::cases(), culprit::cases(), calm::cases()].into_iter().flatten().collect()
}

impl Bench<'_> {
    fn refusing<T>(&mut self, run: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
        self.with_classes(SETTING, |lab| run(lab))
    }
}
