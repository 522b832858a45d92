//! Elastic work: its share over time.

use super::{chart, load, millis};
use crate::admission::{Share, TICK};

/// The share in percent, each half second. Each phase has its seconds, whether the database is
/// busy, and whether there is elastic work to do.
fn shares(phases: &[(u32, bool, bool)]) -> Vec<f64> {
    let (mut share, mut shares) = (Share::default(), Vec::new());
    for &(seconds, busy, working) in phases {
        for _ in 0..10 * seconds {
            let used = if working { share.get() } else { 0.0 };
            // Even an idle database wakes now and then, and may wait for the elastic work's slice.
            let load = if busy { load(1.0, 1.0 - used, 3.0) } else { load(1.0, 0.002, 5.0) };
            share.update(&load, millis(3), TICK.mul_f64(used));
            shares.push(100.0 * share.get());
        }
    }
    shares.into_iter().step_by(5).collect()
}

#[test]
fn a_hog_gets_an_idle_cpu_and_gives_it_back() {
    let shares = shares(&[(16, false, true), (10, true, true), (12, false, true)]);
    assert!(shares[2 * 10] > 50.0 && shares[2 * (16 + 7)] < 15.0);
    insta::assert_snapshot!(chart("share in percent, each half second", shares));
}

#[test]
fn the_share_grows_only_while_it_is_used() {
    let shares =
        shares(&[(10, false, false), (5, false, true), (10, false, false), (5, true, false)]);
    assert_eq!(shares[2 * 9], 5.0);
    insta::assert_snapshot!(chart("share in percent, each half second", shares));
}
