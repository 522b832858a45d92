//! Far more than any real load, and far worse manners.

mod burst;
mod floods;
mod garbage;
mod memory;
mod short_of_cpu;
mod stated;

use anyhow::Result;
use lab::{
    Lab,
    client::Session,
    footprint::{MAX_MEMORY, megabytes},
    gate::Gate,
};

use crate::support::ms;

/// An open connection whose requests cost enough to need a slot.
struct Bystander {
    session: Session,
    query: String,
    answer: String,
}

impl Bystander {
    fn new(lab: &Lab) -> Result<Self> {
        let (mut session, query) = (lab.connect()?, lab.cpu_query(ms(1)));
        Ok(Self { answer: session.value(&query)?, session, query })
    }

    fn is_served(&mut self) -> Result<()> {
        assert_eq!(self.session.value(&self.query)?, self.answer);
        Ok(())
    }
}

fn assert_memory_is_bounded(gate: &Gate, connections: usize) -> Result<()> {
    let memory = gate.footprint()?.memory(connections);
    assert!(memory < MAX_MEMORY, "the daemon takes {} MB", megabytes(memory));
    Ok(())
}
