//! Transactions are parked only while that is seen to pay.

use super::load;
use crate::admission::trial::{Trial, Work};

/// The share of five minutes for which a convoy is parked, if parking changes its pace by `gain`.
fn share_parked(trial: &mut Trial, blocked: u32, gain: f64) -> f64 {
    let parked = (0..3000).filter(|_| {
        let waiting = trial.is_parking();
        let statements = if waiting { 1000.0 * gain } else { 1000.0 } as u64;
        trial.update(Work { statements, blocked, waiting }, &load(1.0, 1.0, 6.0));
        waiting
    });
    parked.count() as f64 / 3000.0
}

#[test]
fn parking_stays_only_where_it_gains() {
    assert!(share_parked(&mut Trial::default(), 50, 1.3) > 0.98);
    assert!(share_parked(&mut Trial::default(), 50, 1.0) < 0.02);
}

#[test]
fn busy_backends_that_do_not_wait_for_each_other_are_never_tried() {
    assert_eq!(share_parked(&mut Trial::default(), 2, 1.3), 0.0);
}

#[test]
fn parking_ends_once_it_has_come_to_cost() {
    let mut trial = Trial::default();
    share_parked(&mut trial, 50, 1.3);
    assert!(share_parked(&mut trial, 50, 0.9) < 0.03);
}
