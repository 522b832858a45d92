//! One measured figure beside its target, and the table of them all.

use std::fmt;

use lab::stats::Latencies;

use super::Pair;
use crate::table::{self, figure, millis};

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// The figure is only for the record.
    None,
}

impl Target {
    fn is_met_by(self, value: f64) -> Option<bool> {
        match self {
            Self::AtLeast(bound) => Some(value >= bound),
            Self::AtMost(bound) => Some(value <= bound),
            Self::None => None,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(f, ">= {bound}"),
            Self::AtMost(bound) => write!(f, "<= {bound}"),
            Self::None => Ok(()),
        }
    }
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Met,
    /// Missed, but met against one of the baseline's own rounds.
    WithinSpread,
    Missed,
}

pub struct Row {
    what: &'static str,
    /// One value for each round. With no baseline, the target is for the value and not a ratio.
    baseline: Vec<f64>,
    measured: Vec<f64>,
    target: Target,
}

impl Row {
    pub fn absolute(
        what: &'static str,
        rounds: impl IntoIterator<Item = f64>,
        target: Target,
    ) -> Self {
        Self { what, baseline: Vec::new(), measured: Vec::from_iter(rounds), target }
    }

    /// Each round gives its baseline, then its measurement.
    pub fn ratio(
        what: &'static str,
        rounds: impl IntoIterator<Item = (f64, f64)>,
        target: Target,
    ) -> Self {
        let (baseline, measured) = rounds.into_iter().unzip();
        Self { what, baseline, measured, target }
    }

    pub fn compare<T>(
        what: &'static str,
        pairs: &[Pair<T>],
        value: impl Fn(&T) -> f64,
        target: Target,
    ) -> Self {
        Self::ratio(
            what,
            pairs.iter().map(|pair| (value(&pair.without), value(&pair.with))),
            target,
        )
    }

    fn median_ratio(&self) -> Option<f64> {
        let ratios: Vec<_> = self.measured.iter().zip(&self.baseline).map(|(a, b)| a / b).collect();
        (!ratios.is_empty()).then(|| median(&ratios))
    }

    fn verdict(&self) -> Option<Verdict> {
        let measured = median(&self.measured);
        let met_against = |baseline: &f64| self.target.is_met_by(measured / baseline) == Some(true);
        Some(if self.target.is_met_by(self.median_ratio().unwrap_or(measured))? {
            Verdict::Met
        } else if self.baseline.iter().any(met_against) {
            Verdict::WithinSpread
        } else {
            Verdict::Missed
        })
    }
}

/// A percentile in milliseconds. With no samples it is not a number, which meets no target.
pub fn percentile(latencies: &Latencies, percent: usize) -> f64 {
    latencies.percentile(percent).map_or(f64::NAN, millis)
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

fn spread(values: &[f64]) -> String {
    match sorted(values)[..] {
        [] => String::new(),
        [only] => figure(only),
        [least, .., most] => {
            format!("{} ({}-{})", figure(median(values)), figure(least), figure(most))
        }
    }
}

pub fn print(cases: &[(&str, Vec<Row>)]) {
    let mut table =
        table::new(&["case", "figure", "baseline", "measured", "ratio", "target", ""], 2);
    for (name, rows) in cases {
        for (index, row) in rows.iter().enumerate() {
            let verdict = match row.verdict() {
                Some(Verdict::Met) => "met",
                Some(Verdict::WithinSpread) => "missed, within spread",
                Some(Verdict::Missed) => "MISSED",
                None => "",
            };
            table.add_row([
                if index == 0 { name } else { "" },
                row.what,
                &spread(&row.baseline),
                &spread(&row.measured),
                &row.median_ratio().map(|ratio| format!("{ratio:.2}x")).unwrap_or_default(),
                &row.target.to_string(),
                verdict,
            ]);
        }
    }
    println!("\n{}\n", table.trim_fmt());
    println!(
        "Medians of the rounds (least-most). The baseline is no gate; for goodput, the capacity."
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_its_rounds() {
        let row = Row::ratio("", [(100.0, 150.0), (50.0, 10.0), (10.0, 12.5)], Target::None);
        assert_eq!(row.median_ratio(), Some(1.25));
        assert_eq!(row.verdict(), None);
        assert_eq!(spread(&row.baseline), "50.0 (10.0-100)");
    }

    #[test]
    fn a_miss_is_told_from_noise() {
        let verdict = |measured| {
            let rounds = [90.0, 100.0, 110.0].map(|baseline| (baseline, measured));
            Row::ratio("", rounds, Target::AtLeast(1.0)).verdict()
        };
        assert_eq!(verdict(100.0), Some(Verdict::Met));
        assert_eq!(verdict(95.0), Some(Verdict::WithinSpread));
        assert_eq!(verdict(85.0), Some(Verdict::Missed));
    }

    #[test]
    fn no_samples_meet_no_target() {
        let row = Row::absolute("", [percentile(&Latencies::default(), 99)], Target::AtMost(100.0));
        assert_eq!(row.verdict(), Some(Verdict::Missed));
    }
}
