//! What each eBPF program adds to the system call that runs it, and what the daemon's verdicts cost.
//!
//! The kernel's own statistics would have to be switched on for the whole host. So a [`stopwatch`]
//! times the calls, with the gate and without. For segments, the cost of calling an empty
//! program is shown apart and taken off, as those statistics leave it out too.

pub mod stopwatch;

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{
    bpf,
    client::Pool,
    gate::{Gate, GateOptions, Status, gate_table},
    hosts,
    process::Run,
};

use super::{
    Bench, Case,
    row::{Row, Target},
};
use crate::storm::Storm;

const SEGMENT: Target = Target::AtMost(300.0);
const STRANGER: Target = Target::AtMost(50.0);

/// In the order in which the stopwatches print them.
const FIGURES: [(&str, Target); 15] = [
    ("calling an empty program, ingress, ns", Target::None),
    ("calling an empty program, egress, ns", Target::None),
    ("ingress, a cheap request, ns", SEGMENT),
    ("egress, its reply, ns", SEGMENT),
    ("ingress, a request that takes a slot, ns", SEGMENT),
    ("egress, its reply, which frees it, ns", SEGMENT),
    ("ingress, another port, ns", STRANGER),
    ("egress, another port, ns", STRANGER),
    ("tag, a segment of a class's cgroup, ns", STRANGER),
    ("lookup, ingress and established, a handshake, ns", Target::None),
    ("accept, ns", Target::None),
    ("close, ns", Target::None),
    ("ssl_write, ns", Target::None),
    ("a wake-up and switch of the database, ns", Target::None),
    ("a wake-up and switch of another cgroup, ns", STRANGER),
];

pub fn cases() -> Vec<Case> {
    vec![Case::new("micro-hooks", hooks), Case::new("micro-verdicts", verdicts)]
}

fn hooks(bench: &mut Bench) -> Result<Vec<Row>> {
    let lab = &bench.lab;
    let make = |name| lab.cgroup().child(name).make();
    let (tasks, sockets, class, bare) =
        (make("tasks")?, make("sockets")?, make("class")?, make("bare")?);
    let (inside, outside) = (tasks.place(&lab.server), &lab.server);
    let program = env::current_exe()?;
    let mut server = inside
        .command(&program)
        .args(["stopwatch", "sockets"])
        .args([tasks.path(), sockets.path(), class.path(), bare.path()])
        .arg(lab.database.libssl()?)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (mut ask, answers) = server.stdin.take().zip(server.stdout.take()).context("no pipes")?;
    let mut answers = BufReader::new(answers).lines();
    let mut measure = || -> Result<Vec<f64>> {
        writeln!(ask)?;
        let mut text = answers.next().context("the stopwatch has ended")?? + " ";
        for place in [&inside, outside] {
            text += &place.command(&program).args(["stopwatch", "switches"]).run()?;
        }
        text.split_whitespace().map(|number| Ok(number.parse()?)).collect()
    };

    let settings = format!("protocol = \"postgres\"\n{}", class.class("tagged", ""));
    let config = gate_table("main", stopwatch::GATED_PORT, &settings);
    let mut rounds = Vec::new();
    for _ in 0..bench.rounds(15) {
        let without = measure()?;
        let mut gate = Gate::from_config(lab, &config)?;
        gate.quiet = true;
        let _links = bpf::link_empty_program(&bare.path())?;
        let with = measure()?;
        let status = gate.status()?;
        ensure!(status.requests > 0 && status.fail_open == 0, "{status:?}");
        rounds.push(Vec::from_iter(with.iter().zip(without).map(|(with, without)| with - without)));
    }
    let row = |(index, (what, target))| {
        Row::absolute(what, rounds.iter().map(|round: &Vec<_>| round[index]), target)
    };
    Ok(FIGURES.into_iter().enumerate().map(row).collect())
}

/// The daemon's whole CPU time is counted, with the kernel's work on its replays and its sockets.
fn verdicts(bench: &mut Bench) -> Result<Vec<Row>> {
    let (lab, span) = (&bench.lab, bench.span(2));
    let one_slot = GateOptions { limit: Some(1), quiet: true, ..GateOptions::default() };
    let grant = || {
        let gate = lab.gate_with(&one_slot)?;
        let pool = Pool::looping(lab, 8, lab.cpu_query(Duration::from_millis(1)))?;
        let cost = cpu_for_each(&gate, span, |status| status.parked_requests)?;
        pool.stop().map(|_| cost)
    };
    let refusal = || {
        let everybody = "from = [\"0.0.0.0/0\"]\nwait = \"nowait\"";
        let settings = hosts::class("all", everybody);
        let gate = lab.gate_with(&GateOptions { settings, ..one_slot.clone() })?;
        let storm = Storm { cost: Duration::from_millis(20), overload: 20.0 };
        let load = storm.start(lab, 50.0, 2 * span);
        let cost = cpu_for_each(&gate, span, |status| status.shed)?;
        load.stop().map(|_| cost)
    };
    let rounds = |measure: &dyn Fn() -> Result<f64>| {
        (0..bench.rounds(3)).map(|_| measure()).collect::<Result<Vec<_>>>()
    };
    Ok(vec![
        Row::absolute("a request parked and granted, µs", rounds(&grant)?, Target::AtMost(15.0)),
        Row::absolute(
            "a connection parked and refused, µs",
            rounds(&refusal)?,
            Target::AtMost(40.0),
        ),
    ])
}

fn cpu_for_each(gate: &Gate, span: Duration, count: fn(&Status) -> usize) -> Result<f64> {
    let read = || anyhow::Ok((count(&gate.status()?), gate.cpu_time()?));
    std::thread::sleep(span / 4);
    let before = read()?;
    std::thread::sleep(span);
    let after = read()?;
    Ok((after.1 - before.1).as_secs_f64() * 1e6 / (after.0 - before.0) as f64)
}
