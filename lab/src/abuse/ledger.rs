//! What the clients sent and were told, to be held against what the database has.

use std::collections::{BTreeMap, BTreeSet};

struct Entry {
    /// As the database must have it.
    row: String,
    acknowledged: bool,
    refused: bool,
}

#[derive(Default)]
pub struct Ledger {
    entries: BTreeMap<u64, Entry>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Discrepancy {
    Lost(u64),
    Doubled(u64),
    StoredThoughRefused(u64),
    /// The row that the database has, which nobody sent.
    Altered(String),
}

impl Ledger {
    /// `row` begins with `id` and a `|`.
    pub fn sending(&mut self, id: u64, row: String) {
        self.entries.insert(id, Entry { row, acknowledged: false, refused: false });
    }

    pub fn acknowledge(&mut self, id: u64) {
        self.entries.get_mut(&id).expect("it was sent").acknowledged = true;
    }

    pub fn refuse(&mut self, id: u64) {
        self.entries.get_mut(&id).expect("it was sent").refused = true;
    }

    pub fn sent(&self) -> usize {
        self.entries.len()
    }

    pub fn acknowledged(&self) -> usize {
        self.entries.values().filter(|entry| entry.acknowledged).count()
    }

    /// What was never acknowledged may be missing from `rows`, but is held to all else.
    pub fn audit(&self, rows: &[String]) -> Vec<Discrepancy> {
        let (mut found, mut discrepancies) = (BTreeSet::new(), Vec::new());
        for row in rows {
            let id = row.split_once('|').and_then(|(id, _)| id.parse().ok());
            match id.filter(|id| self.entries.get(id).is_some_and(|entry| entry.row == *row)) {
                None => discrepancies.push(Discrepancy::Altered(row.clone())),
                Some(id) if !found.insert(id) => discrepancies.push(Discrepancy::Doubled(id)),
                Some(id) if self.entries[&id].refused => {
                    discrepancies.push(Discrepancy::StoredThoughRefused(id))
                }
                Some(_) => {}
            }
        }
        let lost = self.entries.iter().filter(|(id, it)| it.acknowledged && !found.contains(id));
        discrepancies.extend(lost.map(|(&id, _)| Discrepancy::Lost(id)));
        discrepancies
    }
}

#[cfg(test)]
mod tests {
    use super::{Discrepancy::*, *};

    /// Of two transfers, only the first was acknowledged.
    fn audit(rows: &[&str]) -> Vec<Discrepancy> {
        let mut ledger = Ledger::default();
        ledger.sending(1, "1|a".into());
        ledger.sending(2, "2|b".into());
        ledger.acknowledge(1);
        ledger.audit(&Vec::from_iter(rows.iter().map(|&row| row.into())))
    }

    #[test]
    fn only_the_unacknowledged_may_be_missing() {
        assert_eq!(audit(&["2|b", "1|a"]), []);
        assert_eq!(audit(&["1|a"]), []);
        assert_eq!(audit(&["2|b"]), [Lost(1)]);
    }

    #[test]
    fn what_was_refused_must_be_missing() {
        let mut ledger = Ledger::default();
        ledger.sending(1, "1|a".into());
        ledger.refuse(1);
        assert_eq!(ledger.audit(&[]), []);
        assert_eq!(ledger.audit(&["1|a".into()]), [StoredThoughRefused(1)]);
    }

    #[test]
    fn nothing_may_be_doubled_altered_or_made_up() {
        assert_eq!(audit(&["1|a", "2|b", "1|a", "2|b"]), [Doubled(1), Doubled(2)]);
        assert_eq!(audit(&["1|x", "2|x"]), [Altered("1|x".into()), Altered("2|x".into()), Lost(1)]);
        assert_eq!(audit(&["1|a", "3|c"]), [Altered("3|c".into())]);
    }
}
