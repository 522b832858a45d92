//! Who waits: priorities, valves and elastic work.

mod elastic;
mod overload;

use anyhow::Result;
use lab::{Lab, gate::GateOptions};

pub use overload::priority;

use super::{Bench, Case, Pair, Side};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("class-priority", priority),
        Case::new("class-three-at-5x", overload::three_classes),
        Case::new("class-quiet-host", overload::quiet_host),
        Case::new("class-elastic-hog", elastic::hog),
        Case::new("class-elastic-backfill", elastic::backfill),
    ]
}

impl Bench<'_> {
    /// Like [`Bench::with_gate`], for a gate with `classes` and a run with guests.
    pub(super) fn with_classes<T>(
        &mut self,
        classes: &str,
        run: impl FnOnce(&mut Lab) -> Result<T>,
    ) -> Result<T> {
        let options = GateOptions { settings: classes.into(), ..self.gate_options() };
        let gate = self.without_gate(|lab| lab.gate_with(&options))?;
        let result = run(&mut self.lab)?;
        let status = gate.status()?;
        if self.options.log {
            eprintln!("{:?}", status.classes);
        }
        Ok(result)
    }

    /// Like [`Bench::compare`], for a gate with `classes` and a run with guests.
    pub(super) fn compare_with_classes<T>(
        &mut self,
        classes: &str,
        mut run: impl FnMut(&mut Lab, Side) -> Result<T>,
    ) -> Result<Vec<Pair<T>>> {
        self.pairs(|bench, side| match side {
            Side::Baseline => bench.lab.restart().and_then(|()| run(&mut bench.lab, side)),
            Side::Gated => bench.with_classes(classes, |lab| run(lab, side)),
        })
    }
}
