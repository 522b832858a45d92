//! Picks the keys to refuse from: the least important first, and there the largest, until the rest fit.

use super::KeyId;
use crate::admission::Priority;

/// The part of the CPUs that light keys may fill. Beyond it their own queue would grow long.
const LIGHT_SHARE: f64 = 0.8;
/// A key nearly as large as a heavy one is heavy too, or equals would be treated unequally.
const NEARLY: f64 = 0.75;
/// A key that is heavy already counts this much larger, so that equals do not take turns.
const INCUMBENCY: f64 = 1.15;

pub struct Candidate {
    pub key: KeyId,
    pub priority: Priority,
    pub cpus: f64,
    pub is_refusable: bool,
    pub is_heavy: bool,
}

pub fn pick(mut candidates: Vec<Candidate>, capacity: f64) -> Vec<KeyId> {
    let size = |it: &Candidate| it.cpus * if it.is_heavy { INCUMBENCY } else { 1.0 };
    candidates.sort_by(|a, b| a.priority.cmp(&b.priority).then(size(b).total_cmp(&size(a))));
    let (mut room, mut heavy) = (LIGHT_SHARE * capacity, Vec::new());
    // Less important work yields, so it takes no room from the more important.
    for level in candidates.chunk_by(|a, b| a.priority == b.priority) {
        let wanted: f64 = level.iter().map(|it| it.cpus).sum();
        let (mut left, mut largest) = (wanted, None);
        for candidate in level.iter().filter(|it| it.is_refusable) {
            let is_equal = largest.is_some_and(|largest| candidate.cpus >= NEARLY * largest);
            if left <= room && room > 0.0 && !is_equal {
                break;
            }
            heavy.push(candidate.key);
            left -= candidate.cpus;
            largest.get_or_insert(candidate.cpus);
        }
        room -= wanted;
    }
    heavy
}
