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
    /// Missed, but met at one end of the ratio's spread.
    WithinSpread,
    Missed,
}

pub struct Row {
    pub what: String,
    /// One value for each round. With no baseline, the target is for the value and not a ratio.
    baseline: Vec<f64>,
    measured: Vec<f64>,
    pub target: Target,
}

impl Row {
    pub fn absolute(
        what: &'static str,
        rounds: impl IntoIterator<Item = f64>,
        target: Target,
    ) -> Self {
        Self { what: what.into(), baseline: Vec::new(), measured: Vec::from_iter(rounds), target }
    }

    /// Each round gives its baseline, then its measurement.
    pub fn ratio(
        what: impl Into<String>,
        rounds: impl IntoIterator<Item = (f64, f64)>,
        target: Target,
    ) -> Self {
        let (baseline, measured) = rounds.into_iter().unzip();
        Self { what: what.into(), baseline, measured, target }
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

    /// Of the rounds' own ratios, so that drift between the rounds cancels out.
    pub fn ratios(&self) -> Option<Spread> {
        Spread::of(self.measured.iter().zip(&self.baseline).map(|(a, b)| a / b))
    }

    fn verdict(&self) -> Option<Verdict> {
        let ratios = self.ratios();
        let value = ratios.map_or_else(|| median(&self.measured), |it| it.median);
        let meets = |value| self.target.is_met_by(value) == Some(true);
        Some(if self.target.is_met_by(value)? {
            Verdict::Met
        } else if ratios.is_some_and(|it| meets(it.low) || meets(it.high)) {
            Verdict::WithinSpread
        } else {
            Verdict::Missed
        })
    }
}

/// A median, and its 95% confidence interval. Up to eight values, that is the least and the most.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values = sorted(&Vec::from_iter(values));
        // How many values fall below the true median is binomial, whatever their distribution.
        let count = values.len() as f64;
        let outside = (((count - 1.96 * count.sqrt()) / 2.0).round() as usize).saturating_sub(1);
        let low = *values.get(outside)?;
        Some(Self { low, median: median(&values), high: values[values.len() - 1 - outside] })
    }

    fn show(self, number: impl Fn(f64) -> String) -> String {
        let [low, median, high] = [self.low, self.median, self.high].map(number);
        if low == high { median } else { format!("{median} ({low}-{high})") }
    }

    pub fn show_as_ratio(self) -> String {
        let is_fine = self.low < self.high && self.high < 1.04 * self.low;
        self.show(|ratio| format!("{ratio:.*}", if is_fine { 3 } else { 2 }))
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

pub fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

fn spread(values: &[f64]) -> String {
    Spread::of(values.iter().copied()).map(|it| it.show(figure)).unwrap_or_default()
}

pub fn print(cases: &[(&str, Vec<Row>)]) {
    if cases.iter().all(|(_, rows)| rows.is_empty()) {
        return;
    }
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
                &row.what,
                &spread(&row.baseline),
                &spread(&row.measured),
                &row.ratios().map(Spread::show_as_ratio).unwrap_or_default(),
                &row.target.to_string(),
                verdict,
            ]);
        }
    }
    println!("\n{}\n", table.trim_fmt());
    println!(
        "Medians of the rounds (least-most; of more than eight, the median's 95% interval).\n\
         Unless it is named, the baseline is no gate; for goodput, the capacity."
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_its_rounds() {
        let row = Row::ratio("", [(100.0, 150.0), (50.0, 10.0), (10.0, 12.5)], Target::None);
        assert_eq!(row.ratios(), Some(Spread { low: 0.2, median: 1.25, high: 1.5 }));
        assert_eq!(row.verdict(), None);
        assert_eq!(spread(&row.baseline), "50.0 (10.0-100)");
    }

    #[test]
    fn many_rounds_narrow_the_spread() {
        let spread = |count| Spread::of((1..=count).map(f64::from)).map(|it| (it.low, it.high));
        let expected = [None, Some((1.0, 1.0)), Some((1.0, 8.0)), Some((40.0, 61.0))];
        assert_eq!([0, 1, 8, 100].map(spread), expected);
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
