//! What must hold for any load.

use gate_common::origin::ClassId;
use proptest::prelude::*;

use super::sim::*;
use crate::admission::{Policy, Wait, tests::cases};

fn job() -> impl Strategy<Value = Job> {
    let wait = prop::sample::select(&[Wait::Bounded, Wait::Patient, Wait::Nowait]);
    (0..4u8, 0..30u64, 0..30u64, 2..60u64, 0..3i64, wait).prop_map(
        |(class, think, sleep, cpu, priority, wait)| {
            let job = Job::connection(millis(cpu)).from(cpu % 2, priority, wait);
            Job { class: ClassId(class), think: millis(think), sleep: millis(sleep), ..job }
        },
    )
}

proptest! {
    #![proptest_config(cases(12))]

    #[test]
    fn everybody_leaves_and_no_slot_leaks(
        limit in prop::option::of(1..8u32),
        cpus in prop::sample::select(&[0.5, 1.0, 4.0]),
        patience in prop::sample::select(&[300, 60_000]),
        phases in prop::collection::vec((job(), 0.0..5.0, 0.1..1.0), 1..4),
        seed: u64,
    ) {
        let mut sim = Sim::with(limit.map_or(Policy::default(), fixed), cpus, seed);
        sim.patience = millis(patience);
        for (job, times, seconds) in phases {
            sim.offer(job, times, seconds);
        }
        sim.run(13.2);
        prop_assert_eq!(sim.waiters(), 0, "nobody waits past the longest waits");
        sim.run(12.0);
        prop_assert!(sim.is_empty());
        let total = |count: fn(&Tick) -> u64| sim.ticks.iter().map(count).sum::<u64>();
        let ended = total(|tick| (tick.latencies.len() + tick.refusals.len()) as u64 + tick.gave_up);
        prop_assert_eq!(total(|tick| tick.offered), ended);
    }
}
