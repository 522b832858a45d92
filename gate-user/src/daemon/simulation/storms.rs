//! New connections: storms are shed, and nothing else is.

use std::time::Duration;

use super::sim::*;
use crate::admission::{DropMode, Policy, State, Wait};

#[test]
fn storms_keep_their_goodput_and_end_cleanly() {
    for (cpus, query, times) in [
        (1.0, 5, 3.0),
        (1.0, 20, 1.5),
        (1.0, 20, 3.0),
        (1.0, 20, 10.0),
        (1.0, 200, 3.0),
        (1.0, 200, 10.0),
        (8.0, 20, 10.0),
        (128.0, 50, 3.0),
        (128.0, 200, 10.0),
    ] {
        let case = format!("{cpus} CPUs, {query} ms, {times} times");
        let (job, deadline) = (Job::connection(millis(query)), millis(500.max(15 * query)));
        let mut sim = Sim::new(cpus);
        sim.patience = 2 * deadline;
        let onset = if times < 2.0 { 5.0 } else { (2 * deadline).as_secs_f64().max(2.0) };
        sim.offer(job, times, onset);
        let goodput = goodput(sim.offer(job, times, 4.0), job, cpus, deadline);
        assert!(goodput > 0.9, "{case}: {goodput}");
        sim.offer(job, 0.5, 1.0);
        assert_eq!(shed(sim.offer(job, 0.5, 2.0)), 0, "{case}");
        sim.run(2.0);
        assert!(sim.is_empty() && sim.gate.plan().state == State::Calm, "{case}");
    }
}

#[test]
fn refusals_are_prompt() {
    let (mut sim, job) = (Sim::new(1.0).impatient(), Job::connection(millis(23)));
    sim.offer(job, 3.0, 3.0);
    let steady = sim.offer(job, 3.0, 30.0);
    let mut refusals = Vec::from_iter(steady.iter().flat_map(|tick| tick.refusals.clone()));
    refusals.sort();
    assert!(p99(&refusals) < millis(80), "{:?}", p99(&refusals));
}

#[test]
fn no_backlog_that_clears_within_ten_seconds_is_shed() {
    for cpus in [1.0, 16.0] {
        let (job, crowd) = (|cpu| Job::connection(millis(cpu)), |each| each * cpus as usize);
        type Offer<'o> = &'o dyn Fn(&mut Sim);
        let loads: [(&str, Offer); 9] = [
            ("nine tenths of capacity", &|sim| _ = sim.offer(job(10), 0.9, 5.0)),
            ("three seconds' work within one", &|sim| _ = sim.offer(job(50), 3.0, 1.0)),
            ("a quarter too much", &|sim| _ = sim.offer(job(20), 1.25, 5.0)),
            ("twice too much for eight seconds", &|sim| _ = sim.offer(job(40), 2.0, 8.0)),
            ("six seconds' work at once", &|sim| sim.burst(job(60), crowd(100))),
            ("nine in long jobs", &|sim| sim.burst(job(300), crowd(30))),
            ("nine in short jobs", &|sim| sim.burst(job(15), crowd(600))),
            ("sleepers", &|sim| sim.burst(Job { sleep: millis(1000), ..job(10) }, 200)),
            ("a share beside busy tasks", &|sim| {
                sim.own_tasks = crowd(64) as u32;
                sim.offer(job(10), 0.3, 8.0);
            }),
        ];
        for (name, load) in loads {
            let mut sim = Sim::new(cpus);
            load(&mut sim);
            sim.run(10.0);
            assert!(shed(&sim.ticks) == 0 && sim.is_empty(), "{name} on {cpus} CPUs");
        }
    }
}

#[test]
fn patient_clients_are_shed_once_the_backlog_cannot_clear() {
    let (mut sim, job) = (Sim::new(1.0), Job::connection(millis(20)));
    assert_eq!(shed(sim.offer(job, 3.0, 4.0)), 0);
    sim.offer(job, 3.0, 3.0);
    assert!(goodput(sim.offer(job, 3.0, 3.0), job, 1.0, millis(500)) > 0.9);
}

#[test]
fn a_burst_soon_after_a_storm_is_not_shed() {
    let (mut sim, job) = (Sim::new(1.0), Job::connection(millis(10)));
    assert!(shed(sim.offer(job, 10.0, 3.0)) > 0);
    sim.run(1.0);
    sim.burst(job, 200);
    assert_eq!(shed(sim.run(3.0)), 0);
}

#[test]
fn a_storm_whose_clients_pause_before_they_work_keeps_most_of_its_goodput() {
    for cpus in [1.0, 8.0] {
        for (think, sleep) in [(600, 0), (0, 400)] {
            let job =
                Job { think: millis(think), sleep: millis(sleep), ..Job::connection(millis(20)) };
            let deadline = millis(500 + 3 * sleep / 2);
            let mut sim = Sim::new(cpus);
            sim.patience = 2 * deadline;
            // Those that sleep in their statement all get in until the first gives up, and what
            // they have asked for by then takes three times as long to clear.
            sim.offer(job, 3.0, if sleep > 0 { 9.0 } else { 5.0 });
            let goodput = goodput(sim.offer(job, 3.0, 6.0), job, cpus, deadline);
            assert!(goodput > 0.8, "{cpus} CPUs, {think} and {sleep} ms: {goodput}");
        }
    }
}

#[test]
fn sessions_that_log_in_and_stay_idle_do_not_stall_a_storm() {
    let (mut sim, job) = (Sim::new(1.0).impatient(), Job::connection(millis(20)));
    sim.offer(job, 10.0, 2.0);
    sim.burst(Job { think: millis(60_000), ..job }.from(1, 50, Wait::Bounded), 8);
    let ticks = sim.offer(job, 10.0, 2.0);
    assert!(ticks.iter().all(|tick| !tick.refused.contains(&1)));
    assert!(goodput(ticks, job, 1.0, millis(500)) > 0.85);
}

#[test]
fn a_few_lapses_at_a_storms_onset_do_not_let_idle_sessions_stall_it() {
    let (mut sim, job) = (Sim::new(1.0).impatient(), Job::connection(millis(20)));
    let idler = Job { think: millis(60_000), ..job }.from(1, 50, Wait::Bounded);
    sim.burst(idler, 8);
    sim.offer(job, 10.0, 1.5);
    sim.burst(idler, 8);
    assert!(goodput(sim.offer(job, 10.0, 2.0), job, 1.0, millis(500)) > 0.85);
}

#[test]
fn a_wave_of_logins_beside_a_busy_pool_is_no_slower_than_with_no_gate() {
    let slowest = |policy| {
        let mut sim = Sim::with(policy, 1.0, 1);
        sim.burst(Job::pooled(millis(20)), 16);
        sim.run(4.0);
        sim.offer(Job::connection(millis(10)).from(1, 50, Wait::Bounded), 3.0, 0.2);
        sim.run(4.0);
        p99(&latencies(&sim.ticks, 1))
    };
    let [without, with] = [observing(), Policy::default()].map(slowest);
    assert!(with < without.mul_f64(1.25), "{with:?} against {without:?}");
}

#[test]
fn a_trickle_does_not_wait_for_long_queries() {
    let mut sim = Sim::new(1.0);
    sim.burst(Job::connection(Duration::from_secs(60)), 20);
    sim.run(3.0);
    for _ in 0..60 {
        sim.burst(Job::connection(millis(4)), 1);
        assert_eq!(sim.waiters(), 0);
        sim.run(0.05);
    }
}

#[test]
fn a_silent_database_is_not_spoken_for() {
    let (mut sim, job) = (Sim::new(1.0).impatient(), Job::connection(millis(20)));
    assert!(shed(sim.offer(job, 10.0, 2.0)) > 0);
    sim.tamper = |seen| seen.silence = millis(1000);
    sim.offer(job, 10.0, 0.1);
    assert_eq!((shed(sim.offer(job, 10.0, 1.0)), sim.waiters()), (0, 0));
}

#[test]
fn a_database_that_accepts_but_never_answers_is_not_spoken_for() {
    let mut sim = Sim::with(fixed(2), 1.0, 1).impatient();
    sim.tamper = |seen| seen.since_greeting = millis(60_000);
    assert_eq!(shed(sim.offer(Job::connection(millis(20)), 3.0, 6.0)), 0);
}

#[test]
fn a_fixed_limit_is_exact_and_sheds_although_the_cpus_have_room() {
    let mut sim = Sim::with(fixed(3), 64.0, 1);
    sim.burst(Job::connection(millis(30)), 800);
    assert_eq!(sim.waiters(), 797);
    assert_eq!(shed(sim.run(9.0)), 0);
    sim.burst(Job::connection(millis(30)), 3000);
    assert!(shed(sim.run(1.0)) > 2000);
    assert!(sim.ticks.iter().all(|tick| tick.working <= 3));
}

/// The seconds from the onset of a storm to the last tick with a long line.
fn time_to_steady(policy: Policy) -> f64 {
    let mut sim = Sim::with(policy, 1.0, 1).impatient();
    let ticks = sim.offer(Job::connection(millis(20)), 10.0, 12.0);
    ticks.iter().rposition(|tick| tick.waiters > 50).unwrap() as f64 / 10.0
}

#[test]
fn jump_is_the_default_because_it_is_as_quick_as_any_and_spares_bursts() {
    let modes = [DropMode::Slow, DropMode::Jump, DropMode::Both]
        .map(|drop_mode| Policy { drop_mode, ..Policy::default() });
    let [slow, jump, both] = modes.map(time_to_steady);
    assert!(jump <= 1.3 && both <= 1.3 && slow >= 2.0, "{slow} {jump} {both}");

    let shed_of_burst = |policy| {
        let mut sim = Sim::with(policy, 1.0, 1);
        sim.burst(Job::connection(millis(10)), 200);
        shed(sim.run(3.0))
    };
    let [slow, jump, both] = modes.map(shed_of_burst);
    assert!(jump == 0 && slow > 0 && both > 0, "{slow} {jump} {both}");
    assert_eq!(shed_of_burst(Policy { grace_count: 100.try_into().unwrap(), ..modes[0] }), 0);
}

#[test]
fn newest_first_is_the_default_because_answers_come_sooner() {
    let median = |newest_first| {
        let mut sim = Sim::with(Policy { newest_first, ..Policy::default() }, 1.0, 1).impatient();
        sim.offer(Job::connection(millis(8)), 10.0, 2.0);
        let latencies = latencies(sim.offer(Job::connection(millis(8)), 10.0, 3.0), 0);
        latencies[latencies.len() / 2]
    };
    assert!(median(true) < median(false).mul_f64(0.6), "{:?} {:?}", median(true), median(false));
}

#[test]
fn a_single_threaded_server_is_found_out_and_is_not_taken_for_a_frozen_one() {
    for cpus in [1.0, 64.0] {
        let (mut sim, job) = (Sim::new(cpus).impatient(), Job::connection(millis(20)));
        sim.serial = true;
        sim.offer(job, 10.0 / cpus, 6.0);
        sim.tamper = |seen| seen.silence = millis(1500);
        let goodput = goodput(sim.offer(job, 10.0 / cpus, 4.0), job, 1.0, millis(500));
        assert!(goodput > 0.9, "{cpus} CPUs: {goodput}");
    }
}

#[test]
fn a_storm_fills_the_cpus_with_one_client_to_spare_unless_clients_sleep() {
    for cpus in [1.0, 8.0] {
        for sleep in [0, 5, 40] {
            let job = Job { sleep: millis(sleep), ..Job::connection(millis(20)) };
            let mut sim = Sim::new(cpus).impatient();
            sim.offer(job, 3.0, 4.0);
            let steady = sim.offer(job, 3.0, 5.0);
            let case = format!("{cpus} CPUs, {sleep} ms asleep");
            let goodput = goodput(steady, job, cpus, millis(500));
            assert!(goodput > 0.9, "{case}: {goodput}");
            let stretch = steady.iter().map(|tick| tick.stretch).sum::<f64>() / steady.len() as f64;
            assert!(sleep > 0 || stretch < 1.1 + 1.0 / cpus, "{case}: {stretch}");
        }
    }
}

#[test]
fn goodput_is_steady_from_a_storms_onset() {
    for times in [3.0, 10.0] {
        let (mut sim, job) = (Sim::new(1.0).impatient(), Job::connection(millis(22)));
        let onset = sim.offer(job, times, 3.0);
        for (half, ticks) in onset.chunks(5).enumerate().skip(1) {
            let goodput = goodput(ticks, job, 1.0, millis(500));
            assert!(goodput > 0.7, "{times} times, half second {half}: {goodput}");
        }
    }
}

#[test]
fn an_observer_sees_the_overload_and_touches_nobody() {
    let mut sim = Sim::with(observing(), 1.0, 1).impatient();
    let ticks = sim.offer(Job::connection(millis(20)), 3.0, 4.0);
    assert!(ticks[20..].iter().all(|tick| tick.state == State::Overload));
    assert!(shed(ticks) == 0 && ticks.iter().all(|tick| tick.waiters == 0));
}
