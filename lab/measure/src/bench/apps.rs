//! Ordinary applications, which the gate must never hurt.

mod bursts;
mod fixed_limit;
mod neighbours;

use super::Case;

pub fn cases() -> Vec<Case> {
    [neighbours::cases(), bursts::cases(), fixed_limit::cases()].into_iter().flatten().collect()
}
