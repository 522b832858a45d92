//! What must hold for any load. The simulator itself checks, at every step, that no grant exceeds
//! the limit, and that the gate knows of every waiter.

use std::time::{Duration, Instant};

use gate_common::slots::Lane;
use proptest::prelude::*;

use super::{cases, millis, sim::*};
use crate::admission::{
    Load, Policy, TICK, Wait,
    codel::{Backlog, Codel, RESERVE},
    limit::{Controller, Demand},
};

fn job() -> impl Strategy<Value = Job> {
    let wait = prop::sample::select(&[Wait::Bounded, Wait::Patient, Wait::Nowait]);
    (0..5u64, 0..30u64, 2..60u64, 0..3i64, wait).prop_map(|(lane, sleep, cpu, priority, wait)| {
        let job = Job::connection(millis(cpu)).from(cpu % 2, priority, wait);
        Job { lane: Lane::from_bits(lane), sleep: millis(sleep), ..job }
    })
}

pub fn load(cpus: f64, usage: f64, stretch: f64) -> Load {
    let ran = TICK.mul_f64(cpus * usage);
    Load { waited: ran.mul_f64(stretch - 1.0), ran, ..Load::idle(cpus) }
}

proptest! {
    #![proptest_config(cases(12))]

    #[test]
    fn everybody_leaves_and_no_slot_leaks(
        limit in prop::option::of(1..8u32),
        cpus in prop::sample::select(&[0.5, 1.0, 4.0]),
        phases in prop::collection::vec((job(), 0.0..5.0, 0.1..1.0), 1..4),
        seed: u64,
    ) {
        let mut sim = Sim::with(limit.map_or(Policy::default(), fixed), cpus, seed);
        for (job, times, seconds) in phases {
            sim.offer(job, times, seconds);
        }
        sim.run(5.1);
        prop_assert_eq!(sim.waiters, 0, "nobody waits past the longest wait");
        sim.run(12.0);
        prop_assert!(sim.is_empty());
        let (offered, answered) = sim.ticks.iter().fold((0, 0), |sum, tick| (sum.0 + tick.offered, sum.1 + tick.latencies.len()));
        prop_assert_eq!(offered as usize, answered + shed(&sim.ticks));
    }
}

proptest! {
    #![proptest_config(cases(256))]

    /// Each call drops, or leaves the next step in the future, and only drops raise the count.
    #[test]
    fn codel_never_spins(excess in 0.0..1e5, steps in prop::collection::vec((0..2_000_000u64, 0..50usize), 1..30)) {
        let start = Instant::now();
        let (mut codel, mut now) = (Codel::new(&Policy::default(), start), start);
        codel.jump(excess, 0, now);
        for (micros, mut len) in steps {
            now += Duration::from_micros(micros);
            let (most, before) = (codel.count() as usize + len, len);
            while codel.should_drop(Backlog { len, oldest: Some(start) }, now) {
                len -= 1;
            }
            prop_assert!(len >= RESERVE.min(before));
            prop_assert!((1..=most - len).contains(&(codel.count() as usize)));
            let long = Backlog { len: 1000, oldest: Some(start) };
            prop_assert!(!codel.should_drop(long, now));
        }
    }

    #[test]
    fn the_limit_keeps_its_floor_and_recovers_from_it(
        cpus in prop::sample::select(&[0.25, 1.0, 64.0]),
        past in prop::collection::vec((0.0..1.0, 1.0..50.0, any::<bool>(), any::<bool>()), 0..100),
        waiting: bool,
    ) {
        let mut controller = Controller::new(cpus);
        let (floor, calm) = (((2.0 * cpus) as u32).max(2), controller.limit());
        for (usage, stretch, waiting, over_limit) in past {
            controller.update(&load(cpus, usage, stretch), Demand { waiting, over_limit });
            prop_assert!(controller.limit() >= floor);
        }
        (0..10).for_each(|_| controller.update(&load(cpus, 1.0, 20.0), Demand { waiting: true, over_limit: false }));
        prop_assert_eq!(controller.limit(), floor);
        for _ in 0..if waiting { 2 } else { 50 } {
            controller.update(&load(cpus, 0.1, 1.0), Demand { waiting, over_limit: false });
        }
        prop_assert!(controller.limit() >= calm);
    }
}
