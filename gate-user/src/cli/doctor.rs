//! `dbweir doctor`

use std::{
    collections::BTreeMap,
    io::{self, Write},
    num::NonZeroU16,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use gate_common::wire::Protocol;
use libbpf_rs::{MapType, ProgramType};
use nix::sys::utsname::uname;

use crate::{
    config::printable,
    kernel::{
        ancestors,
        cgroup::Mounts,
        discover::{self, Listener, Server},
        hooks::{CGROUP_HOOKS, Hooks},
        privileges, trial,
    },
    servers::mysql,
};

/// The verifier knows the port, and would judge the programs otherwise for one that no server has.
const TRIAL_PORT: u16 = 5432;

#[derive(clap::Args)]
pub struct Args {
    /// Look only at the server on this port [default: every known server]
    #[arg(long)]
    port: Option<NonZeroU16>,
    /// The file with MariaDB's or MySQL's account, as in the gate's `option_file` [default: root, by the socket]
    #[arg(long, value_name = "FILE")]
    option_file: Option<PathBuf>,
}

#[derive(Default)]
struct Findings {
    failures: u32,
}

impl Findings {
    fn say(&self, verdict: &str, text: &str) {
        // The exit status tells the outcome even to a reader who has gone.
        let _ = writeln!(io::stdout(), "{verdict:<5}{}", printable(text));
    }

    /// Something that a gate needs. Its error says what to do.
    fn need<T>(&mut self, good: &str, result: Result<T>) -> Option<T> {
        match &result {
            Ok(_) => self.say("ok", good),
            Err(error) => self.fail(&format!("{error:#}")),
        }
        result.ok()
    }

    fn fail(&mut self, text: &str) {
        self.failures += 1;
        let (cause, remedy) =
            text.split_once("; ").unwrap_or((text, "`dbweir run --verbose` tells more"));
        self.say("FAIL", cause);
        self.say("", remedy);
    }

    /// Something that a gate can do without.
    fn want(&self, has: bool, good: &str, otherwise: &str) {
        if has { self.say("ok", good) } else { self.say("warn", otherwise) }
    }

    /// The same, where there is an error to tell.
    fn attempt(&self, result: Result<()>, good: &str, consequence: &str) {
        match result {
            Ok(()) => self.say("ok", good),
            Err(error) => self.say("warn", &format!("{consequence}, because {error:#}")),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut findings = Findings::default();
    if findings.need("the daemon's privileges", privileges::check()).is_some() {
        for optional in privileges::lacking()? {
            findings.say("warn", &format!("without {}, {}", optional.name, optional.loss));
        }
        kernel(&mut findings);
        if let Some(mounts) = findings.need("cgroup v2 is mounted", Mounts::find()) {
            findings.want(
                mounts.has_cpu_controller(),
                "CPU quotas",
                "there is no cpu controller, so elastic classes get no quota",
            );
            servers(args, &mounts, &mut findings)?;
        }
    }
    ensure!(findings.failures == 0, "{} of the checks failed", findings.failures);
    Ok(())
}

/// Loads the real programs, and gates nothing with them. A version number would say little:
/// distributions add features to old kernels, and verifiers differ between patch releases.
fn kernel(findings: &mut Findings) {
    let release = uname().map(|name| name.release().to_string_lossy().into_owned());
    let good = format!("Linux {} takes the gate's programs", release.unwrap_or_default());
    let programs = [ProgramType::CgroupSkb, ProgramType::SockOps, ProgramType::SkLookup];
    let has_features = programs.iter().all(|kind| kind.is_supported().unwrap_or(false))
        && [MapType::RingBuf, MapType::SkStorage]
            .iter()
            .all(|kind| kind.is_supported().unwrap_or(false));
    let hooks = has_features.then(|| Hooks::load(TRIAL_PORT)).context(
        "this kernel lacks cgroup eBPF or sk_lookup; use a distribution's Linux 6.1 or later",
    );
    if let Some((mut hooks, maps)) = findings.need(&good, hooks.flatten()) {
        findings.attempt(
            hooks.load_tracing(),
            "scheduler tracepoints",
            "the slower schedstat will serve",
        );
        findings.attempt(
            hooks.load_other_tracing(),
            "the tracepoints for Redis and for several gates",
            "Redis's commands cannot be followed, or only one gate can run",
        );
        findings.attempt(hooks.load_probes(), "uprobes", "the server cannot be probed");
        findings.want(
            maps.time_wait.is_none(),
            "ports in TIME_WAIT can be gated",
            "this kernel has CVE-2026-64024, so clients that reuse a port in TIME_WAIT are never made to wait; update it",
        );
    }
}

/// It logs in once, and kills nothing.
fn mysql_statements(port: u16, server: u32, args: &Args, findings: &Findings) {
    let can = |what| format!("the statements on port {port} {what}");
    match mysql::Layout::of(server) {
        Ok(layout) => {
            findings.say("ok", &can("can be seen"));
            let admin = mysql::Admin::connect(&layout, args.option_file.as_deref());
            findings.attempt(admin.map(drop), &can("can be refused"), &can("cannot be refused"));
        }
        Err(error) => findings.attempt(Err(error), "", &can("cannot be seen or refused")),
    }
}

fn servers(args: &Args, mounts: &Mounts, findings: &mut Findings) -> Result<()> {
    let port = args.port;
    let mut ports = BTreeMap::<u16, Vec<Listener>>::new();
    for listener in discover::listeners(port.map_or(0, NonZeroU16::get))? {
        ports.entry(listener.address.port()).or_default().push(listener);
    }
    let mut found = false;
    for (number, listeners) in ports {
        let server = Server::behind(listeners, mounts);
        let protocol = server.as_ref().ok().and_then(|server| crate::servers::detect(&server.name));
        if protocol.is_none() && port.is_none() {
            continue;
        }
        found = true;
        let name = protocol.unwrap_or(Protocol::Tcp).facts().name;
        let Some(server) = findings.need(
            &format!("port {number} ({name}) is worth gating: `dbweir run --port {number}`"),
            server,
        ) else {
            continue;
        };
        let cgroup = &server.task_cgroup.dir;
        findings.want(
            cgroup != mounts.root(),
            &format!("port {number} is served by {} in {}", server.name, cgroup.display()),
            &format!("the server on port {number} has no cgroup of its own, so every task counts as its; run it as a service"),
        );
        findings.need(
            &format!("other eBPF programs leave room for a gate on port {number}"),
            server.socket_cgroups.iter().try_for_each(|cgroup| {
                CGROUP_HOOKS.iter().try_for_each(|&(_, hook)| ancestors::ensure_room(cgroup, hook))
            }),
        );
        findings.need(
            &format!("a replay reaches port {number}"),
            trial::try_replays(&server.listeners),
        );
        if protocol == Some(Protocol::Mysql) {
            mysql_statements(number, server.pid as u32, args, findings);
        }
        if protocol == Some(Protocol::Postgres) {
            findings.attempt(
                crate::servers::postgres::Layout::of(server.pid as u32).map(drop),
                &format!("the statements on port {number} can be seen and refused"),
                &format!("the statements on port {number} cannot be seen or refused"),
            );
        }
    }
    match port {
        Some(port) if !found => findings.fail(&format!("nothing listens on port {port} here; for a container, run this under `nsenter --net`")),
        None if !found => findings.say("warn", "no known server listens here; name one with --port, or for a container run this under `nsenter --net`"),
        _ => {}
    }
    Ok(())
}
