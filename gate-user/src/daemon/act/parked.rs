//! The copies of parked segments, from their arrival to their replay.

use std::collections::HashMap;

use gate_common::{origin::ClassId, record::RecordId};

use crate::kernel::replay::Packet;

/// The most that the daemon keeps for waiters.
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub struct Kept {
    pub packet: Packet,
    pub interface: u32,
    pub class: ClassId,
}

impl Kept {
    fn size(&self) -> usize {
        size_of::<Self>() + self.packet.payload().len()
    }
}

#[derive(Default)]
pub struct Copies {
    by_id: HashMap<RecordId, Kept>,
    bytes: usize,
}

impl Copies {
    pub fn insert(&mut self, id: RecordId, copy: Kept) {
        self.bytes += copy.size();
        self.by_id.insert(id, copy);
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn retain(&mut self, keep: impl Fn(RecordId) -> bool) {
        self.by_id.extract_if(|&id, _| !keep(id)).for_each(|(_, copy)| self.bytes -= copy.size());
    }

    pub fn get(&self, id: RecordId) -> Option<&Kept> {
        self.by_id.get(&id)
    }

    pub fn class_of(&self, id: RecordId) -> Option<ClassId> {
        self.by_id.get(&id).map(|copy| copy.class)
    }

    pub fn is_over_budget(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    pub fn take(&mut self, id: RecordId) -> Option<Kept> {
        self.by_id.remove(&id).inspect(|copy| self.bytes -= copy.size())
    }
}
