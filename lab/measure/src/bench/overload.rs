//! How soon a storm is mastered, and how goodput follows the load up to a hundred times capacity.

use std::{ops::Range, time::Duration};

use anyhow::Result;
use lab::{Lab, pgbench};

use super::{
    Bench, Case,
    front::Front,
    peers,
    plot::{self, Line},
    row::{Row, Target},
    workload::Workload,
};
use crate::{
    storm::{self, Storm},
    table::{self, figure},
};

const OVERLOADS: [f64; 6] = [0.5, 1.0, 2.0, 5.0, 10.0, 20.0];

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("onset", onset),
        Case::new("overload-20x", |bench| heavy(bench, 20.0, 0.95)),
        Case::new("overload-100x", |bench| heavy(bench, 100.0, 0.9)),
        Case::new("overload-curve", curve).with_peers(),
    ]
}

/// Brief, so that it is measured at nearly the same time as what it is compared with.
fn capacity_now(lab: &Lab) -> Result<f64> {
    pgbench::capacity(lab, storm::USUAL.cost, Duration::from_secs(1))
}

/// Each storm hits an idle database, and a gate that has seen none before.
fn onset(bench: &mut Bench) -> Result<Vec<Row>> {
    let settled = bench.window(Duration::from_secs(2), 1500);
    let (mut onsets, mut goodputs, mut let_down) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..bench.rounds(7) {
        let capacity = capacity_now(&bench.lab)?;
        let report = bench.storm(Front::Gate, storm::USUAL, capacity, settled.end, round)?;
        let (steady, clients) = (report.goodput(settled.clone()), report.total());
        onsets.push(steady_after(|window| report.goodput(window), steady, settled.start));
        goodputs.push((capacity, steady));
        let_down.push(clients.let_down() as f64);
    }
    Ok(vec![
        Row::absolute("steady goodput after, s", onsets, Target::AtMost(1.0)),
        Row::ratio("that goodput, /s", goodputs, Target::AtLeast(0.9)),
        Row::absolute("clients late, timed out or failed", let_down, Target::None),
    ])
}

/// The seconds from which every half second has nearly the `steady` goodput, by when the answers
/// came. It is infinite if they have not come by `latest`.
fn steady_after(goodput: impl Fn(Range<Duration>) -> f64, steady: f64, latest: Duration) -> f64 {
    const WINDOW: Duration = Duration::from_millis(500);
    const STEP: Duration = Duration::from_millis(20);
    /// A window holds some twenty answers, so a smaller shortfall may be chance.
    const SHORTFALL: f64 = 0.25;

    let starts = (0..).map(|step| STEP * step).take_while(|&start| start <= latest);
    let is_poor = |&start: &Duration| goodput(start..start + WINDOW) <= (1.0 - SHORTFALL) * steady;
    match starts.filter(is_poor).last() {
        None => 0.0,
        Some(start) if start + STEP > latest => f64::INFINITY,
        // The next window passes although this much of it may still be empty.
        Some(start) => (start + STEP + WINDOW.mul_f64(SHORTFALL)).as_secs_f64(),
    }
}

fn heavy(bench: &mut Bench, overload: f64, target: f64) -> Result<Vec<Row>> {
    let storm = Storm { overload, ..storm::USUAL };
    let window = bench.window(Storm::RECOGNISED, 2000);
    let mut rounds = Vec::new();
    let mut before = capacity_now(&bench.lab)?;
    for round in 0..bench.rounds(7) {
        let report = bench.storm(Front::Gate, storm, before, window.end, round)?;
        let after = capacity_now(&bench.lab)?;
        rounds.push((before.midpoint(after), report.goodput(window.clone())));
        before = after;
    }
    Ok(vec![Row::ratio("goodput, /s", rounds, Target::AtLeast(target))])
}

/// The peers keep the settings that are best at ten times capacity, as they would in service.
fn curve(bench: &mut Bench) -> Result<Vec<Row>> {
    let [haproxy, pgbouncer] = peers::best_in_a_storm(bench, capacity_now(&bench.lab)?)?;
    let fronts = [Front::Gate, haproxy, pgbouncer, Front::Nothing];
    let mut lines = fronts.map(|front| Line::new(front.to_string(), []));
    let header = ["goodput / capacity"].into_iter().chain(lines.iter().map(|it| &*it.name));
    let mut table = table::new(&Vec::from_iter(header), 1);
    for overload in OVERLOADS {
        let storm = Storm { overload, ..storm::USUAL };
        // A mild overload takes longer to tell from a burst.
        let onset =
            if overload > 1.0 && overload < 3.0 { storm.onset() } else { Storm::RECOGNISED };
        let capacity = capacity_now(&bench.lab)?;
        let workload = Workload::Storm { storm, capacity, window: bench.window(onset, 1500) };
        let scores = bench.score_in_turns(fronts, &workload, 2)?;
        let capacity = capacity.midpoint(capacity_now(&bench.lab)?);
        let shares = scores.map(|it| it.rate() / capacity);
        lines.iter_mut().zip(shares).for_each(|(line, share)| line.points.push((overload, share)));
        table.add_row([format!("at {overload}x")].into_iter().chain(shares.map(figure)));
    }
    println!("{}\n", table.trim_fmt());
    plot::overload_curve(&bench.options.plots, &lines)?;
    Ok(Vec::new())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::workload::window;

    /// For a goodput of 1, but for none at all during `gap`.
    fn steady_after_gap(gap: Range<Duration>) -> f64 {
        let goodput = |it: Range<Duration>| {
            let lost = it.end.min(gap.end).saturating_sub(it.start.max(gap.start));
            1.0 - lost.div_duration_f64(it.end - it.start)
        };
        steady_after(goodput, 1.0, Duration::from_secs(2))
    }

    #[test]
    fn goodput_is_steady_from_the_end_of_its_last_gap() {
        assert_eq!(steady_after_gap(window(0, 0)), 0.0);
        assert!((0.7..0.73).contains(&steady_after_gap(window(0, 700))));
        assert!((1.4..1.43).contains(&steady_after_gap(window(1000, 1400))));
        assert_eq!(steady_after_gap(window(0, 3000)), f64::INFINITY);
    }
}
