//! An operator's path: check the host, watch, enforce, find the culprit, and turn it off.

mod check;
mod doctor;
mod following;
mod incident;
mod observe;
mod reload;
mod service;
mod set;
mod throttle;
mod top;
mod why;

use std::process::Command;

use anyhow::Result;
use lab::{
    Lab,
    client::RunningLoad,
    gate::{Gate, gate_table},
    hosts::{Cgroup, class},
    postgres::PORT,
    process::describe,
    services::plain::PlainServer,
};

use crate::support::{assert_all_answered, burst, ms};

/// For a second server on the lab's own host.
const OTHER_PORT: u16 = 7001;

/// How many clients [`line_up`] sends.
const LINE: usize = 40;

/// The database's `[[gate]]`, whose `settings` begin on line 4.
fn main_gate(settings: &str) -> String {
    gate_table("main", PORT, settings)
}

fn plain_gate(port: u16) -> String {
    gate_table("plain", port, "protocol = \"tcp\"")
}

fn plain_cgroup(lab: &Lab) -> Result<Cgroup> {
    lab.cgroup().child("plain").make()
}

fn other_server(lab: &Lab) -> Result<PlainServer> {
    PlainServer::start(lab, &lab.network.server, &plain_cgroup(lab)?, OTHER_PORT)
}

/// Runs a config whose servers are all listening.
fn attached(lab: &Lab, config: &str) -> Result<Gate> {
    let gate = Gate::from_config(lab, config)?;
    gate.wait_until_attached()?;
    Ok(gate)
}

/// Checks that the command exits with 1, and that all of `words` are in what it says.
fn assert_refused(command: &mut Command, words: &[&str]) -> Result<()> {
    let output = command.output()?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert_eq!(output.status.code(), Some(1), "`{}` said: {said}", describe(command));
    for word in words {
        assert!(said.contains(word), "no {word:?} in: {said}");
    }
    Ok(())
}

/// A gate at which the lab's clients are never shed.
fn patient_gate(lab: &Lab, limit: u32) -> String {
    let patient = format!("from = [\"{}\"]\nwait = \"patient\"", lab.client_address());
    main_gate(&format!("limit = {limit}\n{}", class("app", &patient)))
}

/// Sends clients that take one slot two seconds to serve, and returns once most of them wait.
fn line_up(lab: &Lab, gate: &Gate) -> Result<RunningLoad> {
    let clients = burst(lab, LINE, lab.cpu_query(ms(50)));
    gate.wait_until("the clients wait", |status| status.waiting_connections > LINE / 2)?;
    Ok(clients)
}

/// Checks that those who were lined up were all served, counted once, and left no slot taken.
fn nobody_was_lost(gate: &Gate, clients: RunningLoad) -> Result<()> {
    assert_all_answered(&clients.finish()?.total());
    let status = gate.wait_until_idle()?;
    assert_eq!((status.offered, status.shed, status.breaker), (LINE, 0, None));
    Ok(())
}
