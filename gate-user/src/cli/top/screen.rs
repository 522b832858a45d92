//! Draws one gate.

use ratatui::{
    Frame,
    layout::{Constraint, Layout},
    style::{Color, Stylize},
    symbols::Marker,
    text::Line,
    widgets::{Axis, Block, Chart, Dataset, GraphType, Paragraph, Row, Table},
};

use super::history::{History, SECONDS, Series};
use crate::snapshot::{Crowd, GateSnapshot};

pub struct Screen<'s> {
    pub gate: &'s GateSnapshot,
    pub crowd: &'s Crowd,
    /// The name of each of the crowd's valves.
    pub clients: Vec<String>,
    pub history: &'s History,
}

impl Screen<'_> {
    pub fn draw(&self, frame: &mut Frame) {
        use Constraint::{Fill, Length};
        let [head, upper, lower, tables] =
            Layout::vertical([Length(3), Fill(1), Fill(1), Fill(1)]).areas(frame.area());
        let [upper, lower, tables] =
            [upper, lower, tables].map(|row| Layout::horizontal([Fill(1); 2]).areas::<2>(row));
        frame.render_widget(self.head(), head);
        let colours = [Color::Cyan, Color::Red, Color::Yellow, Color::Green];
        for ((series, colour), area) in
            self.history.series().iter().zip(colours).zip([upper, lower].concat())
        {
            frame.render_widget(chart(series, colour), area);
        }
        frame.render_widget(self.valves(), tables[0]);
        frame.render_widget(self.holders(), tables[1]);
    }

    fn head(&self) -> Paragraph<'_> {
        let gate = self.gate;
        let colour = match gate {
            GateSnapshot { attached: false, .. } | GateSnapshot { overloaded: true, .. } => {
                Color::Red
            }
            GateSnapshot { breaker: Some(_), .. } | GateSnapshot { waiters: 1.., .. } => {
                Color::Yellow
            }
            _ => Color::Green,
        };
        let title = format!("{} ({}, port {})", gate.name, gate.protocol, gate.port);
        let figures = format!(
            "{} holding, {} waiting; {:.0}% of the CPUs in use, stretch {:.1}; {} of {} connections shed",
            gate.holders,
            gate.waiters,
            100.0 * gate.cpu_usage,
            gate.stretch,
            gate.shed,
            gate.offered
        );
        Paragraph::new(vec![
            Line::from(vec![title.bold(), "   q quits, Tab shows the next gate".dim()]),
            Line::from(gate.summary.as_str().fg(colour)),
            Line::from(figures),
        ])
    }

    fn valves(&self) -> Table<'_> {
        let rows = self.crowd.valves.iter().zip(&self.clients).map(|(valve, client)| {
            [
                client.clone(),
                valve.class.clone(),
                format!("{:.1}", valve.per_second),
                valve.waiters.to_string(),
            ]
        });
        table(" Heaviest valves ", ["client", "class", "parked/s", "waiting"], rows)
    }

    fn holders(&self) -> Table<'_> {
        let rows = self.crowd.holders.iter().map(|holder| {
            let pid = holder.pid.map_or("logging in".into(), |pid| pid.to_string());
            [
                pid,
                holder.lane.clone(),
                format!("{:.1?}", holder.held),
                if holder.lapsed { "lapsed" } else { "held" }.into(),
            ]
        });
        table(" Holders ", ["backend PID", "lane", "for", "slot"], rows)
    }
}

fn table<'t>(
    title: &'t str,
    header: [&'t str; 4],
    rows: impl Iterator<Item = [String; 4]>,
) -> Table<'t> {
    let widths =
        [Constraint::Fill(1), Constraint::Length(10), Constraint::Length(8), Constraint::Length(7)];
    Table::new(rows.map(Row::new), widths)
        .header(Row::new(header).bold())
        .block(Block::bordered().title(title))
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
        .x_axis(Axis::default().bounds([-SECONDS, 0.0]).labels(["-60 s", "now"]).dim())
        .y_axis(
            Axis::default()
                .bounds([0.0, top])
                .labels(["0".into(), format!("{top:>5}")])
                .labels_alignment(ratatui::layout::Alignment::Right)
                .dim(),
        )
}
