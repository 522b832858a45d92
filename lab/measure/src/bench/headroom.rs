//! The server's connections run out, while its CPUs idle.

use std::{thread, time::Duration};

use anyhow::Result;
use lab::{
    Lab,
    client::{Arrivals, Connections, Load, Summary},
    hosts::Guest,
    services::Kind,
};

use super::{
    Bench, Case, Side,
    row::{Row, Target},
};
use crate::table;

const MAX_CONNECTIONS: usize = 60;
/// Per second.
const LEAKS: f64 = 40.0;
const VISITS: f64 = 5.0;
/// The visitors come for this long before the trouble begins, and a closed connection is surely gone.
const CALM: Duration = Duration::from_secs(1);
const TO_CLOSE: Duration = Duration::from_millis(30);

pub fn cases() -> Vec<Case> {
    let mariadb = [Kind::Mariadb];
    vec![
        Case::new("connections-leak", |bench| crowd_out(bench, None, "SELECT pg_sleep(600)")),
        Case::new("connections-lock", |bench| {
            bench.lab.ask("CREATE TABLE locked (n int)")?;
            crowd_out(bench, Some("BEGIN; LOCK TABLE locked"), "SELECT * FROM locked")
        }),
        Case::new("connections-mariadb", |bench| crowd_out(bench, None, "SELECT SLEEP(600)"))
            .on(mariadb),
        Case::new("connections-fit", fit),
    ]
}

/// Starts the server afresh, with few connections. The lab's user is a superuser, and could have
/// the reserved ones too.
fn shrink(lab: &mut Lab) -> Result<()> {
    if lab.services.is_empty() {
        let settings =
            format!("max_connections = {MAX_CONNECTIONS}\nsuperuser_reserved_connections = 0");
        return lab.database.restart_with_settings(&settings);
    }
    lab.restart()?;
    lab.ask(&format!("SET GLOBAL max_connections = {MAX_CONNECTIONS}")).map(drop)
}

fn crowd_out(bench: &mut Bench, lock: Option<&str>, stay: &str) -> Result<Vec<Row>> {
    let (mut hog, span) = (bench.lab.guest()?, bench.span(10));
    let mut run = |bench: &mut Bench, side, seed| -> Result<Summary> {
        shrink(&mut bench.lab)?;
        let options = bench.gate_options();
        let lab = &mut bench.lab;
        let _gate = (side == Side::Gated).then(|| lab.gate_with(&options)).transpose()?;
        let mut blocker = lock.map(|_| lab.connect()).transpose()?;
        blocker.as_mut().zip(lock).map(|(session, sql)| session.query(sql)).transpose()?;
        let arrivals = Arrivals::Poisson { per_second: VISITS, span: CALM + span, seed };
        let visits =
            Load::patient(arrivals, "SELECT 1".into()).start(&lab.clients, lab.destination());
        thread::sleep(CALM);
        let leak = Load::patient(Arrivals::steady(LEAKS, span + CALM), stay.into());
        let _leak = lab.as_guest(&mut hog, |lab| leak.start(&lab.clients, lab.destination()));
        let visitors = visits.finish()?.summary(CALM..Duration::MAX);
        table::print_messages("the visitors", &visitors.errors);
        Ok(visitors)
    };
    let pairs = (0..bench.rounds(1))
        .map(|round| bench.pair(round, |bench, side| run(bench, side, round.into())))
        .collect::<Result<Vec<_>>>()?;
    let got_in = |it: &Summary| it.percent(it.answered);
    Ok(vec![
        Row::absolute(
            "visitors let in, %",
            pairs.iter().map(|it| got_in(&it.with)),
            Target::AtLeast(99.0),
        ),
        Row::absolute("  with no gate", pairs.iter().map(|it| got_in(&it.without)), Target::None),
    ])
}

fn fit(bench: &mut Bench) -> Result<Vec<Row>> {
    const STEADY: usize = 20;
    shrink(&mut bench.lab)?;
    let (options, lab) = (bench.gate_options(), &mut bench.lab);
    let [mut alone, mut steady, mut old, mut new] =
        [lab.guest()?, lab.guest()?, lab.guest()?, lab.guest()?];
    let _gate = lab.gate_with(&options)?;
    let mut open = |host: &mut Guest, count| {
        thread::sleep(TO_CLOSE * count as u32);
        let one = |lab: &Lab| Connections::pool(&lab.clients, lab.target(), 1).ok();
        lab.as_guest(host, |lab| Vec::from_iter((0..count).filter_map(|_| one(lab))))
    };
    let lone = open(&mut alone, MAX_CONNECTIONS).len();
    let (kept, mut olds) = (open(&mut steady, STEADY), open(&mut old, MAX_CONNECTIONS - STEADY));
    let (pooled, mut news) = (kept.len() + olds.len(), Vec::new());
    while olds.pop().is_some() {
        news.extend(open(&mut new, 1));
    }
    let row =
        |what, count| Row::absolute(what, [count as f64], Target::AtLeast(MAX_CONNECTIONS as f64));
    Ok(vec![
        row("connections of a lone client", lone),
        row("  of two pools", pooled),
        row("  after a rolling deploy", kept.len() + news.len()),
    ])
}
