//! A storm and a bad query on a throw-away PostgreSQL, each without the gate and with it.

use std::{thread, time::Duration};

use anyhow::Result;
use clap::Args;
use lab::{Lab, client::Report, gate::GateOptions, postgres::PORT};

use crate::{
    bad_query::{self, CREATE_INDEX, DEADLINE, DROP_INDEX, ONSET, Running, SETTING},
    load::{show_progress, watch},
    storm::{self, Storm},
    table::{self, figure},
};

const STORM: Storm = storm::USUAL;

#[derive(Args)]
pub struct Options {
    /// How long each overload lasts
    #[arg(long, default_value_t = 10)]
    seconds: u64,
}

pub fn run(options: &Options) -> Result<()> {
    let span = Duration::from_secs(options.seconds);
    STORM.window(span)?;
    println!(
        "Starting a throw-away PostgreSQL on one CPU, in its own cgroup and network namespace."
    );
    let mut lab = Lab::start()?;
    show_storm(&mut lab, span)?;
    lab.database.restart()?;
    show_bad_query(&mut lab, span)
}

fn quiet(settings: &str) -> GateOptions {
    GateOptions { quiet: true, settings: settings.into(), ..GateOptions::default() }
}

fn show_storm(lab: &mut Lab, span: Duration) -> Result<()> {
    println!("\n1. A storm of new connections\n");
    let window = STORM.window(span)?;
    let capacity = STORM.capacity(lab)?;
    println!(
        "With a connection for each {:?} query, it can answer {} a second.",
        STORM.cost,
        figure(capacity)
    );

    let rate = figure(STORM.overload * capacity);
    println!("Offering it {rate} a second for {span:?}, with no gate...");
    let without = watch(STORM.start(lab, capacity, span))?;
    lab.database.restart()?;

    println!("Offering the same again, behind `dbweir run --port {PORT}`...");
    let _gate = lab.gate_with(&quiet(""))?;
    let with = watch(STORM.start(lab, capacity, span))?;

    println!("\nAfter the first {:?}, with a deadline of {:?}:\n", window.start, STORM.deadline());
    table::print_loads(&[("no gate", &without), ("dbweir", &with)], window);
    Ok(())
}

fn show_bad_query(lab: &mut Lab, span: Duration) -> Result<()> {
    println!("\n2. A query that turns costly\n");
    bad_query::create_table(lab)?;
    println!(
        "Over a pool of {} connections, an application asks {} lookups a second, and {} other queries.",
        bad_query::POOL,
        bad_query::USUAL.per_second,
        bad_query::OTHERS_PER_SECOND
    );
    println!("Dropping the lookups' index for {span:?}, with no gate...");
    let without = drop_index(lab, span)?;
    lab.database.restart()?;
    lab.ask(CREATE_INDEX)?;

    println!("Dropping it again, behind a gate with `{SETTING}`...");
    let _gate = lab.gate_with(&quiet(SETTING))?;
    let with = drop_index(lab, span)?;

    println!("\nAfter the first {ONSET:?}, with a deadline of {DEADLINE:?}:\n");
    let loads = [
        ("others, no gate", &without[0]),
        ("others, dbweir", &with[0]),
        ("lookups, no gate", &without[1]),
        ("lookups, dbweir", &with[1]),
    ];
    table::print_loads(&loads, ONSET..span);
    Ok(())
}

/// How the other queries fared, and the lookups.
fn drop_index(lab: &Lab, span: Duration) -> Result<[Report; 2]> {
    let mut operator = lab.connect()?;
    let Running { culprit, others } = bad_query::USUAL.start(lab, span)?;
    operator.query(DROP_INDEX)?;
    show_progress(&others)?;
    thread::sleep(DEADLINE);
    Ok([others.abandon(), culprit.abandon()])
}
