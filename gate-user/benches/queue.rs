//! The queue's cost per operation, as the number of waiters grows.

use std::{hint::black_box, time::Instant};

use dbweir::admission::{Queue, Valve, Waiter};
use gate_common::origin::ClientId;
use rand::{Rng, SeedableRng, rngs::SmallRng};

const SIZES: [usize; 5] = [10, 100, 1_000, 10_000, 100_000];
const ROUNDS: usize = 9;
const PAIRS: u32 = 100_000;

/// Nanoseconds for one arrival, grant or drop, with 32 clients spread over all priorities.
fn measure(size: usize) -> f64 {
    let (mut rng, start) = (SmallRng::seed_from_u64(1), Instant::now());
    let (mut queue, mut arrivals) = (Queue::new(start), 0);
    let mut arrive = |queue: &mut Queue<u64>| {
        arrivals += 1;
        let (client, since) =
            (rng.random_range(0..32), start + std::time::Duration::from_micros(arrivals));
        let priority = (client * 100 / 31).try_into().expect("it is at most 100");
        let valve = Valve { priority, client: ClientId(client as u64), ..Valve::default() };
        queue.push(Waiter { since, valve, item: arrivals }, since);
        since
    };
    let now = (0..size).map(|_| arrive(&mut queue)).last().unwrap_or(start);
    queue.rank(now + std::time::Duration::from_secs(2));

    let began = Instant::now();
    for pair in 0..PAIRS {
        let now = arrive(&mut queue);
        let victim = if pair % 2 == 0 { queue.pop_victim(now) } else { None };
        black_box(victim.or_else(|| queue.pop_next(true, now)));
    }
    assert_eq!(queue.len(), size);
    began.elapsed().as_secs_f64() * 1e9 / f64::from(2 * PAIRS)
}

fn main() {
    // The sizes take turns, so that a drifting machine favours none.
    let rounds: Vec<_> = (0..ROUNDS).map(|_| SIZES.map(measure)).collect();
    let median = |value: &dyn Fn(&[f64; 5]) -> f64| {
        let mut values: Vec<_> = rounds.iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    println!("waiters  ns per operation  against 10");
    for (at, size) in SIZES.iter().enumerate() {
        println!(
            "{size:>7}  {:>16.0}  {:>9.2}x",
            median(&|round| round[at]),
            median(&|round| round[at] / round[0])
        );
    }
}
