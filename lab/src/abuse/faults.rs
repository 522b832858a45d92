//! What is done to the daemon, the database and the network. Each fault checks that it took effect.

use std::{ops::Range, thread, time::Duration};

use anyhow::{Context, Result, ensure};

use super::{Soak, start_gate};
use crate::{
    gate::gate_table,
    hosts::class,
    network::Hook,
    postgres::PORT,
    process::{Run, Signal},
    wait,
};

/// In each spell of refusals.
const MIN_REFUSED: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Terminate,
    Freeze,
    Reload,
    BadReload,
    Set,
    PacketLoss,
    DatabaseRestart,
    Refusals,
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::Kill,
        Self::Terminate,
        Self::Freeze,
        Self::Reload,
        Self::BadReload,
        Self::Set,
        Self::PacketLoss,
        Self::DatabaseRestart,
        Self::Refusals,
    ];

    pub fn ends_the_daemon(self) -> bool {
        matches!(self, Self::Kill | Self::Terminate)
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Kill => "SIGKILL, and a new daemon",
            Self::Terminate => "SIGTERM, and a new daemon",
            Self::Freeze => "SIGSTOP and SIGCONT",
            Self::Reload => "reloads of a good file",
            Self::BadReload => "reloads of a bad file",
            Self::Set => "changes by `set`",
            Self::PacketLoss => "spells of packet loss",
            Self::DatabaseRestart => "restarts of the database",
            Self::Refusals => "spells of refusing statements",
        }
    }
}

impl Soak {
    pub(super) fn inflict(&mut self, fault: Fault) -> Result<()> {
        let shared = self.traffic.shared.clone();
        match fault {
            Fault::Kill => shared.disruptions.during(|| self.replace_daemon(Signal::SIGKILL)),
            Fault::Terminate => shared.disruptions.during(|| self.replace_daemon(Signal::SIGTERM)),
            Fault::Freeze => shared.disruptions.during(|| self.freeze()),
            Fault::Reload => self.reload(),
            Fault::BadReload => self.reload_badly(),
            Fault::Set => self.set(),
            Fault::PacketLoss => shared.disruptions.during(|| self.lose_packets()),
            Fault::DatabaseRestart => shared.database_restarts.during(|| self.restart_database()),
            Fault::Refusals => shared.refusals.during(|| self.refuse_statements()),
        }
    }

    pub(super) fn linger(&mut self, millis: Range<u64>) {
        thread::sleep(Duration::from_millis(self.rng.u64(millis)));
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.rng.usize(..choices.len())]
    }

    fn replace_daemon(&mut self, signal: Signal) -> Result<()> {
        self.retire_daemon(signal)?;
        wait::until("every weight is back", || Ok(self.lab.lowered_tasks()?.is_empty()))?;
        self.linger(0..400);
        self.gate = start_gate(&self.lab)?;
        Ok(())
    }

    /// For less than it takes the heartbeat to go stale, or for more.
    fn freeze(&mut self) -> Result<()> {
        self.gate.daemon.signal(Signal::SIGSTOP)?;
        self.linger(50..1500);
        self.gate.daemon.signal(Signal::SIGCONT)
    }

    fn reload(&mut self) -> Result<()> {
        let limit = self.pick(&["\"auto\"", "\"auto\"", "2", "6"]);
        let (priority, from) = (self.rng.u8(..=100), self.lab.client_address());
        let class = class("app", &format!("from = [\"{from}\"]\npriority = {priority}"));
        self.lab.configure(&gate_table("main", PORT, &format!("limit = {limit}\n{class}")))?;
        self.gate.command("reload")?.run()?;
        ensure!(self.status()?.class("app")?.priority == priority, "a reload had no effect");
        Ok(())
    }

    fn reload_badly(&mut self) -> Result<()> {
        let mistake = self.pick(&["port = 0", "prot = 5432", "port = 5432\nlimit = -1", "[["]);
        self.lab.configure(&format!("[[gate]]\nname = \"other\"\n{mistake}"))?;
        let complaint = self.gate.command("reload")?.run().err().context("a bad file was taken")?;
        ensure!(complaint.to_string().contains("the old config stays"), complaint);
        ensure!(self.status()?.name == "main", "a bad file had an effect");
        Ok(())
    }

    fn set(&mut self) -> Result<()> {
        let settings = [
            self.pick(&["mode=enforce", "mode=enforce", "mode=observe"]),
            self.pick(&["limit=auto", "limit=auto", "limit=1", "limit=4"]),
            self.pick(&["target=5ms", "target=20ms", "target=50ms"]),
            self.pick(&["drop_mode=jump", "drop_mode=both"]),
            self.pick(&["newest_first=true", "newest_first=false"]),
        ];
        self.gate.set(&settings.join(" "))?;
        ensure!(settings[0].ends_with(&self.status()?.mode), "`set` had no effect");
        self.gate.set("mode=enforce").map(drop)
    }

    /// In both directions, and of replays too. Resets are spared: TCP never repeats one, so a client
    /// that waits for a reply would hang, whoever had sent it.
    fn lose_packets(&mut self) -> Result<()> {
        let percent = self.rng.u8(2..=10);
        let hosts = [(&self.lab.network.server, "dport"), (&self.lab.network.client, "sport")];
        let hosts = hosts.map(|(host, port)| (host.clone(), port));
        for (host, port) in &hosts {
            let segments = format!("tcp {port} {PORT} tcp flags & rst == 0");
            let rule = format!("{segments} numgen random mod 100 < {percent} counter drop");
            host.add_rule(Hook::Input, &rule)?;
        }
        self.linger(300..1500);
        for (host, _) in &hosts {
            wait::until("a packet has been dropped", || Ok(host.counted_by_rules()? > 0))?;
            host.clear_rules()?;
        }
        Ok(())
    }

    /// The tellers are a saturated pool. In the midst of it, the daemon freezes or packets are lost.
    fn refuse_statements(&mut self) -> Result<()> {
        let shared = self.traffic.shared.clone();
        let before = shared.books().statements_refused;
        self.gate.set("refuse=statements limit=auto")?;
        wait::until("statements are refused", || {
            Ok(shared.books().statements_refused >= before + MIN_REFUSED)
        })?;
        let also = if self.rng.bool() { Fault::Freeze } else { Fault::PacketLoss };
        self.inflict(also)?;
        self.gate.set("refuse=connections")?;
        wait::until("the probe is detached", || Ok(!self.status()?.statements.probing))
    }

    fn restart_database(&mut self) -> Result<()> {
        if self.rng.bool() { self.lab.restart() } else { self.lab.restart_in_new_cgroup() }
    }
}
