//! The drills' scores as a grid.

use std::path::Path;

use anyhow::Result;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::Column;
use crate::bench::plot::{self, COLOURS, TEXT};

const TITLE: &str = "Innocent traffic answered in time, over the most possible";
/// In pixels: the drills' names, a cell, the columns' names, and a line of those.
const LABELS: i32 = 92;
const CELL: (i32, i32) = (92, 26);
const HEADER: i32 = 66;
const LINE: i32 = 18;
/// The letters that fit a cell.
const LETTERS: usize = 13;

pub fn draw(dir: &Path, drills: &[&str], columns: &[&Column]) -> Result<()> {
    let rows = [drills, &["mean"]].concat();
    let height = 50 + HEADER + CELL.1 * rows.len() as i32;
    // The mean stands a little apart.
    let top = |row| HEADER + CELL.1 * row + if row as usize == drills.len() { 6 } else { 0 };
    let text = |across| TextStyle::from(TEXT).pos(Pos::new(across, VPos::Center));
    plot::write(dir, "drills", height as u32, TITLE, |area| {
        for (name, row) in rows.iter().zip(0..) {
            area.draw_text(name, &text(HPos::Left), (0, top(row) + CELL.1 / 2))?;
        }
        for (column, left) in columns.iter().zip((LABELS..).step_by(CELL.0 as usize)) {
            let middle = left + CELL.0 / 2;
            for (line, at) in lines(&column.name).iter().zip(1..) {
                area.draw_text(line, &text(HPos::Center), (middle, LINE * at))?;
            }
            for (score, row) in column.with_mean().zip(0..) {
                let corners =
                    [(left + 1, top(row) + 1), (left + CELL.0 - 1, top(row) + CELL.1 - 1)];
                area.draw(&Rectangle::new(corners, COLOURS[0].mix(0.05 + 0.95 * score).filled()))?;
                let style = text(HPos::Center).color(if score > 0.6 { &WHITE } else { &BLACK });
                area.draw_text(&format!("{score:.2}"), &style, (middle, top(row) + CELL.1 / 2))?;
            }
        }
        Ok(())
    })
}

fn lines(name: &str) -> Vec<&str> {
    let wrap = |part| match str::rsplit_once(part, ' ').filter(|_| part.len() > LETTERS) {
        Some((first, last)) => vec![first, last],
        None => vec![part],
    };
    name.split(", ").flat_map(wrap).collect()
}
