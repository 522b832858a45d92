//! `dbweir top` names the culprit.

use anyhow::Result;
use lab::{Lab, client::Pool, terminal::Terminal};

use super::{
    attached,
    incident::{offer, page, pool_of},
    main_gate,
};
use crate::support::storm;

/// The figures in the row of this client: its share of the CPUs, then running, yielding, waiting,
/// refused and connects.
fn figures(screen: &str, name: &str) -> Option<Vec<f64>> {
    let (_, row) = screen.lines().find_map(|line| line.split_once(&format!(" {name} ")))?;
    let words = row.split(|letter: char| letter.is_whitespace() || "│%".contains(letter));
    Some(words.filter_map(|word| if word == "-" { Some(0.0) } else { word.parse().ok() }).collect())
}

#[test]
fn it_ranks_shapes_and_clients_while_observing() -> Result<()> {
    let lab = Lab::start()?;
    let (web, crawler) = (pool_of(&lab, "web")?, pool_of(&lab, "crawler")?);
    let gate = attached(&lab, &main_gate("mode = \"observe\""))?;
    let _loads = [offer(&web, page(&lab), 50.0), offer(&crawler, page(&lab), 1500.0)];
    let _sleepers = Pool::looping(&lab, 3, "SELECT pg_sleep(0.5)".into())?;

    let mut top = Terminal::open(&lab, &gate.command("top")?)?;
    top.wait_until("the crawler has most of the CPU, and the sleepers wait", |screen| {
        let [crawler, web, sleepers] =
            ["crawler", "web", "(no name)"].map(|it| figures(screen, it));
        let place = |word| screen.find(word).unwrap_or(usize::MAX);
        crawler.is_some_and(|it| it[0] > 50.0 && it[1] > 1.0)
            && web.is_some_and(|it| it[0] < 30.0)
            && sleepers.is_some_and(|it| it[0] < 10.0 && it[3] > 2.0)
            && place("count") < place("pg_sleep")
            && screen.contains("pg_sleep")
    })
}

#[test]
fn it_shows_a_storms_address_and_restores_the_terminal() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    let _storm = storm(&lab, &gate)?;
    let mut top = Terminal::open(&lab, &gate.command("top")?)?;
    top.wait_until("the storm's connections and refusals are shown", |screen| {
        figures(screen, &lab.client_address().to_string())
            .is_some_and(|it| it[4] > 50.0 && it[5] > 100.0)
    })?;

    assert!(top.screen().alternate_screen());
    top.press('q')?;
    top.process.finish()?;
    let screen = top.screen();
    assert!(!screen.alternate_screen() && !screen.hide_cursor(), "the terminal is not restored");
    Ok(())
}
