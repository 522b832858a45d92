//! Draws one gate.

use ratatui::{
    Frame,
    layout::{Constraint, Layout},
    style::{Color, Stylize},
    symbols::Marker,
    text::Line,
    widgets::{Axis, Block, Chart, Dataset, GraphType, Paragraph, Row, Table, Wrap},
};

use super::history::{History, SECONDS, Series};
use crate::{
    admission::episodes::{Kind, Usage, shorten},
    config::printable,
    explain::percent,
    health::UsageRow,
    snapshot::{Crowd, GateSnapshot},
};

/// The headings of a [`Usage`]'s figures, each as wide as its column.
const FIGURES: [&str; 6] = ["CPUs", "running", "yielding", "waiting", "refused/s", "connects/s"];

/// Of the column that names a shape or a client: an IPv6 address fits in most cases.
const NAME_WIDTH: u16 = 28;

pub struct Screen<'s> {
    pub gate: &'s GateSnapshot,
    pub crowd: &'s Crowd,
    /// Each with its label.
    pub addresses: Vec<(String, UsageRow)>,
    pub history: &'s History,
}

impl Screen<'_> {
    pub fn draw(&self, frame: &mut Frame) {
        use Constraint::{Fill, Length};
        // On a small terminal, the tables matter more.
        let chart_height = if frame.area().height >= 30 { 7 } else { 0 };
        let [head, charts, shapes, clients] =
            Layout::vertical([Length(3), Length(chart_height), Fill(2), Fill(3)])
                .areas(frame.area());
        frame.render_widget(self.head(), head);
        let colours = [Color::Cyan, Color::Yellow, Color::Red, Color::Green];
        let charts = Layout::horizontal([Fill(1); 4]).areas::<4>(charts);
        for ((series, colour), area) in self.history.series().iter().zip(colours).zip(charts) {
            frame.render_widget(chart(series, colour), area);
        }
        let upper =
            if self.gate.sees_statements() { self.shapes(shapes.width) } else { self.holders() };
        frame.render_widget(upper, shapes);
        frame.render_widget(self.clients(clients.height), clients);
    }

    fn head(&self) -> Paragraph<'_> {
        let gate = self.gate;
        let colour = if !gate.attached || gate.health.saturated || gate.overloaded {
            Color::Red
        } else if gate.breaker.is_some() || gate.waiters > 0 {
            Color::Yellow
        } else {
            Color::Green
        };
        let title = format!("{} ({}, port {})", gate.name, gate.protocol, gate.port);
        let figures = format!(
            "   {} of the CPUs in use, stretch {:.1}",
            percent(gate.health.cpu_usage),
            gate.health.stretch
        );
        let keys = "   q quits, Tab shows the next gate";
        let lines = vec![
            Line::from(vec![title.bold(), figures.into(), keys.dim()]),
            Line::from(printable(&gate.summary).fg(colour)),
        ];
        Paragraph::new(lines).wrap(Wrap { trim: true })
    }

    fn ranked(&self, kind: Kind) -> impl Iterator<Item = &UsageRow> {
        self.crowd.usage.iter().filter(move |row| Kind::of(&row.who) == kind)
    }

    fn shapes(&self, width: u16) -> Table<'_> {
        // Shapes open no connections.
        let figures = &FIGURES[..FIGURES.len() - 1];
        let widths = ["12345678"].iter().chain(figures).map(|heading| heading.len() as u16);
        let room = width.saturating_sub(2 + widths.clone().map(|width| width + 1).sum::<u16>());
        let rows = self.ranked(Kind::Shape).map(|row| {
            let text =
                shorten(&printable(row.statement.as_deref().unwrap_or_default()), room.into());
            let figures = self.figures(row.usage).take(figures.len());
            self.row(row, [row.who.name()].into_iter().chain(figures).chain([text]))
        });
        let header = ["shape"].iter().chain(figures).chain(&["statement"]);
        table(" Statements ", header.copied(), widths.chain([room]), rows)
    }

    /// Each kind gets an equal part of the lines, and what the others leave.
    fn clients(&self, height: u16) -> Table<'_> {
        let named = |kind| Vec::from_iter(self.ranked(kind).map(|row| (row.who.name(), row)));
        let addresses = self.addresses.iter().map(|(label, row)| (label.clone(), row)).collect();
        let kinds = [named(Kind::User), named(Kind::Application), addresses];
        let mut rows = Vec::from_iter(kinds.iter().enumerate().flat_map(|(kind, rows)| {
            rows.iter().enumerate().map(move |(rank, row)| (kind, rank, row))
        }));
        rows.sort_by_key(|&(_, rank, _)| rank);
        rows.truncate(usize::from(height).saturating_sub(3));
        rows.sort_by_key(|&(kind, rank, _)| (kind, rank));
        let rows = rows.into_iter().map(|(_, rank, (label, row))| {
            let kind = if rank == 0 { Kind::of(&row.who).label() } else { "" };
            let label = if label.is_empty() { "(no name)".into() } else { printable(label) };
            self.row(row, [kind.into(), label].into_iter().chain(self.figures(row.usage)))
        });
        let widths = ["application".len() as u16, NAME_WIDTH];
        let widths = widths.into_iter().chain(FIGURES.map(|heading| heading.len() as u16));
        table(" Clients ", ["by", "name"].into_iter().chain(FIGURES), widths, rows)
    }

    fn figures(&self, usage: Usage) -> impl Iterator<Item = String> + use<> {
        let count = |count: f64| match count {
            ..0.05 => "-".into(),
            ..9.95 => format!("{count:.1}"),
            _ => format!("{count:.0}"),
        };
        let counts =
            [usage.running, usage.yielding, usage.waiting, usage.refused, usage.connections];
        let share = percent(usage.cpu / self.gate.cpus.max(f64::MIN_POSITIVE));
        let figures = [share].into_iter().chain(counts.map(count));
        figures.zip(FIGURES).map(|(figure, heading)| format!("{figure:>0$}", heading.len()))
    }

    /// The present episode's likeliest cause stands out.
    fn row(&self, of: &UsageRow, cells: impl Iterator<Item = String>) -> Row<'static> {
        let is_cause = self.crowd.cause.as_ref() == Some(&of.who);
        if is_cause { Row::new(cells).red().bold() } else { Row::new(cells) }
    }

    /// Where statements cannot be seen, their backends' PIDs lead to them.
    fn holders(&self) -> Table<'_> {
        let rows = self.crowd.holders.iter().map(|holder| {
            Row::new([
                holder.pid.map_or("logging in".into(), |pid| pid.to_string()),
                holder.lane.clone(),
                format!("{:.1?}", holder.held),
                if holder.lapsed { "lapsed" } else { "held" }.into(),
            ])
        });
        table(" Holders ", ["backend PID", "lane", "for", "slot"], [12; 4], rows)
    }
}

fn table<'t>(
    title: &'t str,
    header: impl IntoIterator<Item = &'t str>,
    widths: impl IntoIterator<Item = u16>,
    rows: impl Iterator<Item = Row<'t>>,
) -> Table<'t> {
    Table::new(rows, widths).header(Row::new(header).bold()).block(Block::bordered().title(title))
}

fn chart(series: &Series, colour: Color) -> Chart<'_> {
    let top = series.points.iter().fold(1.0, |top: f64, point| top.max(point.1)).ceil();
    let latest = series.points.last().map_or(0.0, |point| point.1);
    let digits = usize::from(latest.fract() != 0.0 && latest < 100.0);
    let line = Dataset::default()
        .marker(Marker::Braille)
        .graph_type(GraphType::Line)
        .fg(colour)
        .data(&series.points);
    Chart::new(vec![line])
        .block(
            Block::bordered().title(format!(" {}: {latest:.digits$}{} ", series.name, series.unit)),
        )
        .x_axis(Axis::default().bounds([-SECONDS, 0.0]))
        .y_axis(
            Axis::default()
                .bounds([0.0, top])
                .labels(["0".into(), top.to_string()])
                .labels_alignment(ratatui::layout::Alignment::Right)
                .dim(),
        )
}
