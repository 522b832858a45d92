//! How figures are printed.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use comfy_table::{CellAlignment, Table, TableComponent, presets};
use lab::client::{Report, Summary};

/// A table whose columns after the first `labels` are figures.
pub fn new(header: &[&str], labels: usize) -> Table {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_style(TableComponent::HeaderLines, '-')
        .set_header(header);
    for column in table.column_iter_mut().skip(labels) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

/// Three significant digits, or all of the whole ones.
pub fn figure(value: f64) -> String {
    if value.is_nan() {
        return "-".into();
    }
    let decimals = match value.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

pub fn millis(latency: Duration) -> f64 {
    latency.as_secs_f64() * 1e3
}

fn latency(latency: Option<Duration>) -> String {
    latency.map_or("-".into(), |latency| format!("{} ms", figure(millis(latency))))
}

/// Prints what each load came to during `window`, side by side.
pub fn print_loads(loads: &[(&str, &Report)], window: Range<Duration>) {
    let header: Vec<_> = [""].into_iter().chain(loads.iter().map(|(name, _)| *name)).collect();
    let mut table = new(&header, 1);
    let summaries: Vec<_> =
        loads.iter().map(|(_, report)| report.summary(window.clone())).collect();
    let goodputs = loads.iter().map(|(_, report)| figure(report.goodput(window.clone())));
    table.add_row(["goodput, answers/s".into()].into_iter().chain(goodputs));
    let mut row = |name: &str, cell: fn(&Summary) -> String| {
        table.add_row([name.into()].into_iter().chain(summaries.iter().map(cell)));
    };
    row("clients", |it| it.offered.to_string());
    row("  answered in time", |it| it.answered.to_string());
    row("  answered late", |it| it.late.to_string());
    row("  refused", |it| it.refused().to_string());
    row("  timed out", |it| it.timed_out.to_string());
    row("  other errors", |it| it.failed().to_string());
    row("answer, p50", |it| latency(it.answer_latency.percentile(50)));
    row("answer, p99", |it| latency(it.answer_latency.percentile(99)));
    row("refusal, p50", |it| latency(it.refusal_latency.percentile(50)));
    row("refusal, p99", |it| latency(it.refusal_latency.percentile(99)));
    println!("{}\n", table.trim_fmt());
    for ((name, _), summary) in loads.iter().zip(&summaries) {
        print_messages(name, &summary.refusals);
        print_messages(name, &summary.errors);
    }
}

pub fn print_messages(name: &str, messages: &BTreeMap<String, usize>) {
    for (message, count) in messages {
        println!("{name}: {count} heard \"{message}\"");
    }
}

/// Prints how the clients that arrived in each second of `span` fared.
pub fn print_series(report: &Report, span: Duration) {
    let mut table = new(
        &["second", "clients", "in time", "late", "refused", "timed out", "errors", "answer, p99"],
        0,
    );
    for second in 0..span.as_secs() {
        let it = report.summary(Duration::from_secs(second)..Duration::from_secs(second + 1));
        let counts = [it.offered, it.answered, it.late, it.refused(), it.timed_out, it.failed()];
        let cells = [second.to_string()].into_iter().chain(counts.map(|count| count.to_string()));
        table.add_row(cells.chain([latency(it.answer_latency.percentile(99))]));
    }
    println!("{}\n", table.trim_fmt());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_the_digits_that_matter() {
        let printed = [0.0, 0.0314, 0.314, 1.772, 31.41, 31415.9, f64::NAN].map(figure);
        assert_eq!(printed, ["0", "0.031", "0.31", "1.77", "31.4", "31416", "-"]);
    }
}
