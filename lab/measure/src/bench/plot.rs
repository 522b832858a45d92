//! The bench's figures as SVG files.

use std::{fs, path::Path};

use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::row::{Row, Spread, Target};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub const USUAL_DIR: &str = "target/plots";

pub const WIDTH: u32 = 760;
const TITLE: (&str, u32) = ("sans-serif", 19);
pub const TEXT: (&str, u32) = ("sans-serif", 15);

/// From Okabe and Ito's palette, which the colour-blind can tell apart.
pub const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 158, 115), RGBColor(213, 94, 0)];
const GRID: RGBColor = RGBColor(230, 230, 230);
const MARK: RGBColor = RGBColor(110, 110, 110);

#[derive(Clone)]
pub struct Line {
    /// For the legend, unless it is empty.
    pub name: String,
    /// The line breaks where a value is not a number.
    pub points: Vec<(f64, f64)>,
}

impl Line {
    pub fn new(name: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self { name: name.into(), points: Vec::from_iter(points) }
    }

    fn pieces(&self, colour: RGBColor) -> impl Iterator<Item = PathElement<(f64, f64)>> {
        let pieces = self.points.split(|(_, value)| value.is_nan());
        pieces
            .filter(|it| !it.is_empty())
            .map(move |it| PathElement::new(it, colour.stroke_width(2)))
    }
}

/// The greatest of each coordinate.
fn extent(lines: &[Line]) -> (f64, f64) {
    let points = lines.iter().flat_map(|line| &line.points);
    points.fold((0.0, 0.0), |(right, top), &(x, y)| (x.max(right), y.max(top)))
}

fn dashed(
    from: (f64, f64),
    to: (f64, f64),
) -> DashedLineSeries<std::array::IntoIter<(f64, f64), 2>, i32> {
    DashedLineSeries::new([from, to], 10, 10, MARK.into())
}

pub fn write(
    dir: &Path,
    name: &str,
    height: u32,
    title: &str,
    draw: impl FnOnce(Area) -> Result<()>,
) -> Result<()> {
    fs::create_dir_all(dir)?;
    let path = dir.join(name).with_extension("svg");
    let page = SVGBackend::new(&path, (WIDTH, height)).into_drawing_area();
    page.fill(&WHITE)?;
    draw(page.margin(6, 4, 8, 16).titled(title, TITLE)?)?;
    page.present()?;
    eprintln!("Wrote {}", path.display());
    Ok(())
}

/// Names the lines in a row at the top of `area`, and returns the rest of it.
fn legend<'a>(area: Area<'a>, lines: &[Line]) -> Result<Area<'a>> {
    if lines.iter().all(|line| line.name.is_empty()) {
        return Ok(area);
    }
    let (row, rest) = area.split_vertically(28);
    let style = TextStyle::from(TEXT).pos(Pos::new(HPos::Left, VPos::Center));
    let mut left = 50;
    for (line, colour) in lines.iter().zip(COLOURS) {
        row.draw(&PathElement::new([(left, 14), (left + 18, 14)], colour.stroke_width(3)))?;
        row.draw_text(&line.name, &style, (left + 24, 14))?;
        left += 48 + 7 * line.name.len() as i32;
    }
    Ok(rest)
}

/// Both coordinates are multiples of the capacity.
pub fn overload_curve(dir: &Path, lines: &[Line]) -> Result<()> {
    write(dir, "overload-curve", 400, "A connection for each query of 20 ms", |area| {
        let loads = Vec::from_iter(lines[0].points.iter().map(|&(load, _)| load));
        let (left, (right, top)) = (loads[0], extent(lines));
        let area = legend(area, lines)?;
        let mut chart = ChartBuilder::on(&area)
            .x_label_area_size(44)
            .y_label_area_size(56)
            .build_cartesian_2d(
                (left..right).log_scale().with_key_points(loads),
                0.0..1.1 * top.max(1.0),
            )?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style(TEXT)
            .x_label_formatter(&|load| format!("{load}×"))
            .y_label_formatter(&|share| format!("{share:.1}×"))
            .x_desc("offered load, against capacity")
            .y_desc("answers in time, against capacity")
            .draw()?;
        chart.draw_series(dashed((left, 1.0), (right, 1.0)))?;
        // The first line is drawn last, so that nothing hides it.
        for (line, colour) in lines.iter().zip(COLOURS).rev() {
            chart.draw_series(line.pieces(colour))?;
            chart.draw_series(line.points.iter().map(|&it| Circle::new(it, 3, colour.filled())))?;
        }
        Ok(())
    })
}

/// Each panel has a caption, lines over time, and perhaps a level to mark.
pub fn profile(dir: &Path, name: &str, panels: &[(&str, Vec<Line>, Option<f64>)]) -> Result<()> {
    let title = format!("Load profile: {}", name.replace('-', " "));
    write(dir, &format!("profile-{name}"), 640, &title, |area| {
        let areas = legend(area, &panels[0].1)?.split_evenly((panels.len(), 1));
        for (area, (caption, lines, level)) in areas.iter().zip(panels) {
            let (right, top) = extent(lines);
            let (right, top) = (right.ceil(), 1.1 * top.max(level.unwrap_or(1.0)));
            area.draw_text(caption, &TEXT.into(), (48, 6))?;
            let mut chart = ChartBuilder::on(area)
                .margin_top(22)
                .x_label_area_size(22)
                .y_label_area_size(48)
                .build_cartesian_2d(0.0..right, 0.0..top)?;
            chart
                .configure_mesh()
                .max_light_lines(0)
                .bold_line_style(GRID)
                .label_style(TEXT)
                .y_labels(4)
                .x_label_formatter(&|seconds| format!("{seconds} s"))
                .y_label_formatter(&f64::to_string)
                .draw()?;
            if let &Some(level) = level {
                chart.draw_series(dashed((0.0, level), (right, level)))?;
            }
            for (line, colour) in lines.iter().zip(COLOURS) {
                chart.draw_series(line.pieces(colour))?;
            }
        }
        Ok(())
    })
}

/// The ratios among `rows`, each of which comes with the name of its case.
pub fn ratios<'a>(dir: &Path, rows: impl Iterator<Item = (&'a str, &'a Row)>) -> Result<()> {
    const PITCH: u32 = 24;
    const FRAME: u32 = 60;

    let bars = rows.filter_map(|(case, row)| {
        let (figure, rival) = row.what.split_once(" against ")?;
        let bar = Bar {
            label: format!("{case}, against {rival}"),
            ratio: row.ratios()?,
            target: row.target,
        };
        Some((figure.starts_with("p99"), bar))
    });
    let (latencies, rates): (Vec<_>, Vec<_>) = bars.partition(|&(is_latency, _)| is_latency);
    let mut panels =
        vec![("Answers per second: more is better", rates), ("p99: less is better", latencies)];
    panels.retain(|(_, bars)| !bars.is_empty());
    if panels.is_empty() {
        return Ok(());
    }
    let height = |bars: usize| FRAME + PITCH * bars as u32;
    let total = 40 + panels.iter().map(|(_, bars)| height(bars.len())).sum::<u32>();
    write(
        dir,
        "ratios",
        total,
        "dbweir with default settings: median, spread and target (▲)",
        |mut area| {
            for (caption, bars) in panels {
                let panel;
                (panel, area) = area.split_vertically(height(bars.len()));
                draw_bars(&panel, caption, &Vec::from_iter(bars.into_iter().map(|(_, bar)| bar)))?;
            }
            Ok(())
        },
    )
}

struct Bar {
    label: String,
    ratio: Spread,
    target: Target,
}

fn draw_bars(area: &Area, caption: &str, bars: &[Bar]) -> Result<()> {
    const LABELS: i32 = 340;
    const RATIOS: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];

    let (left, right, bottom) = (RATIOS[0], RATIOS[4], -(bars.len() as f64));
    area.draw_text(caption, &TEXT.into_font().style(FontStyle::Bold).into(), (0, 14))?;
    let mut chart = ChartBuilder::on(area)
        .margin_top(32)
        .margin_left(LABELS)
        .margin_right(120)
        .x_label_area_size(24)
        .build_cartesian_2d(
            (left..right).log_scale().with_key_points(RATIOS.into()),
            bottom..0.0,
        )?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .bold_line_style(GRID)
        .label_style(TEXT)
        .x_label_formatter(&|ratio| format!("{ratio}×"))
        .draw()?;
    chart.draw_series([PathElement::new([(1.0, bottom), (1.0, 0.0)], MARK)])?;
    let (plot, ink) = (chart.plotting_area(), COLOURS[0]);
    let style = TextStyle::from(TEXT).pos(Pos::new(HPos::Left, VPos::Center));
    for (Bar { label, ratio, target }, row) in bars.iter().zip(0..) {
        // What is off the scale is drawn hollow at its edge.
        let at = |ratio: f64| (ratio.clamp(left, right), -0.5 - f64::from(row));
        let dot = if (left..=right).contains(&ratio.median) { ink.filled() } else { ink.into() };
        plot.draw(&PathElement::new([at(ratio.low), at(ratio.high)], ink.stroke_width(2)))?;
        plot.draw(&Circle::new(at(ratio.median), 4, dot))?;
        if let &(Target::AtLeast(bound) | Target::AtMost(bound)) = target {
            plot.draw(
                &(EmptyElement::at(at(bound)) + TriangleMarker::new((0, 8), 4, BLACK.filled())),
            )?;
        }
        for (text, edge, offset) in
            [(label.clone(), left, -LABELS), (ratio.show_as_ratio(), right, 12)]
        {
            plot.draw(&(EmptyElement::at(at(edge)) + Text::new(text, (offset, 0), style.clone())))?;
        }
    }
    Ok(())
}
