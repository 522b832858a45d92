//! A gated server with more open connections than one process or one address can have.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::{
    Lab,
    drivers::PYTHON,
    gate::{Gate, gate_table},
    network::Family,
    process::Process,
};

const PORT: u16 = 7000;
/// The most connections of one process, on either side, and so of one client address.
const SHARE: usize = 10_000;

pub struct Crowd<'a> {
    pub gate: Gate,
    lab: &'a Lab,
    size: usize,
    clients: Vec<Process>,
    _server: Process,
}

impl<'a> Crowd<'a> {
    /// Starts the server and its gate, with no connections yet.
    pub fn start(lab: &'a Lab) -> Result<Self> {
        let mut command = lab.cgroup().child("crowd").make()?.place(&lab.server).command(PYTHON);
        command.arg(lab.write_file("crowd_server.py", include_str!("crowd/server.py"))?);
        command.args([PORT.to_string(), SHARE.to_string()]);
        let mut server = Process::start(&mut command, lab.dir())?;
        server.wait_for_log("Ready to accept connections")?;
        let gate = Gate::from_config(lab, &gate_table("main", PORT, ""))?;
        gate.wait_until_attached()?;
        Ok(Self { gate, lab, size: 0, clients: Vec::new(), _server: server })
    }

    /// Returns how long it took to open the new connections and to ask once on each.
    pub fn grow_to(&mut self, size: usize) -> Result<Duration> {
        let lab = self.lab;
        let script = lab.write_file("crowd_clients.py", include_str!("crowd/clients.py"))?;
        let server = lab.network.server.address(Family::V4);
        let mut took = Duration::ZERO;
        while self.size < size {
            let count = SHARE.min(size - self.size);
            let source = format!("192.0.2.{}", 100 + self.clients.len());
            lab.network.client.run(&format!("ip address add {source}/24 dev eth0"))?;
            let mut command = lab.client.command(PYTHON);
            command.arg(&script).args([source, server.to_string()]);
            command.args([PORT.to_string(), count.to_string()]);
            let mut clients = Process::start(&mut command, lab.dir())?;
            clients.wait_for_log(" seconds")?;
            let log = clients.log();
            let seconds = log.split(' ').next().context("the clients gave no time")?;
            took += Duration::from_secs_f64(seconds.parse()?);
            self.clients.push(clients);
            self.size += count;
        }
        Ok(took)
    }
}
