//! A plain TCP server that a test puts where it likes: on any port, host and cgroup of the lab.

use std::{fs, net::SocketAddr, process::Command};

use anyhow::{Context, Result};

use super::busy_server_script;
use crate::{
    Lab,
    drivers::PYTHON,
    hosts::Cgroup,
    network::{Family, Host},
    process::Process,
    wire::Destination,
};

/// Answers a number, alone on a line, once it has counted that far.
pub struct PlainServer {
    pub destination: Destination,
    _process: Process,
}

impl PlainServer {
    pub fn start(lab: &Lab, host: &Host, cgroup: &Cgroup, port: u16) -> Result<Self> {
        let mut command = cgroup.place(&lab.server.on_host(host)).unprivileged(PYTHON)?;
        command.arg(busy_server_script(lab)?).arg(port.to_string());
        Self::launch(lab, &mut command, host, port)
    }

    /// The server runs in `cgroup`, and inherits a listener that was made in another.
    pub fn activated(lab: &Lab, cgroup: &Cgroup, port: u16) -> Result<Self> {
        let manager = lab.cgroup().child("manager").make()?;
        let mut command = manager.place(&lab.server).command(PYTHON);
        command
            .arg(lab.write_file("activator.py", include_str!("activator.py"))?)
            .arg(port.to_string())
            .arg(busy_server_script(lab)?)
            .args(cgroup.place(&lab.server).member_lists());
        Self::launch(lab, &mut command, &lab.network.server, port)
    }

    fn launch(lab: &Lab, command: &mut Command, host: &Host, port: u16) -> Result<Self> {
        let mut process = Process::start(command, lab.dir())?;
        process.wait_for_log("Ready to accept connections")?;
        let address = SocketAddr::new(host.address(Family::V4), port);
        Ok(Self { destination: Destination::Tcp(address), _process: process })
    }

    /// One visit from the lab's clients.
    pub fn visit(&self, lab: &Lab) -> Result<()> {
        lab.clients.ask(&self.destination, "1").map(drop)
    }
}

/// A random high port that no TCP socket has, in the network namespace of any process.
pub fn unused_port() -> Result<u16> {
    let processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    let tables = processes.flat_map(|dir| ["net/tcp", "net/tcp6"].map(|table| dir.join(table)));
    let sockets: String = tables.filter_map(|table| fs::read_to_string(table).ok()).collect();
    // Below the ports that the kernel hands out by default.
    let mut ports = (0..100).map(|_| fastrand::u16(20_000..32_000));
    ports.find(|port| !sockets.contains(&format!(":{port:04X} "))).context("every port is in use")
}
