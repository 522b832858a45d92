//! Puts episodes, and a gate that is not helping, into plain words.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    admission::episodes::{
        Actions, DiskUse, Episode, Kind, Levers, Measure, Resource, Rise, Suspect, Unhelped,
        pileup::Pileup,
    },
    config::printable,
    health::Health,
};

/// Of an episode's suspects. `why --json` has them all.
const MAX_SHOWN: usize = 4;

/// A throttle that leaves the culprit this part of the CPUs leaves the rest to the others.
const THROTTLED_SHARE: f64 = 0.5;

pub const THROTTLING: &str = "Refusing statements, because a throttle says so.";
pub const KEEPING_HEADROOM: &str =
    "Keeping the server's last connections from the clients that hold the most.";
const CONNECTIONS_USED_UP: &str = "The server has no connections left for ordinary users, and the gate is not helping, because it cannot end any; see `dbweir why`.";

/// An episode, as the history has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub gate: String,
    pub port: u16,
    /// In RFC 3339.
    pub started_at: String,
    /// The daemon stopped before the episode did.
    pub cut_short: bool,
    #[serde(flatten)]
    pub episode: Episode,
    /// Those that would help, ready for a shell.
    pub commands: Vec<String>,
}

impl Entry {
    /// A command must name its gate if the daemon has others.
    pub fn new(
        gate: &str,
        port: u16,
        has_others: bool,
        started_at: SystemTime,
        episode: Episode,
    ) -> Self {
        let only = if has_others { format!(" --gate {}", quoted(gate)) } else { String::new() };
        Self {
            gate: gate.into(),
            port,
            started_at: timestamp(started_at),
            cut_short: false,
            commands: remedies(&episode)
                .into_iter()
                .map(|it| format!("dbweir {it}{only}"))
                .collect(),
            episode,
        }
    }

    pub fn headline(&self) -> String {
        let end = match self {
            Self { episode: Episode { ongoing: true, .. }, .. } => " so far",
            Self { cut_short: true, .. } => ", until the daemon stopped",
            _ => "",
        };
        let length = span(self.episode.seconds);
        printable(&format!("{}: overloaded from {}, for {length}{end}", self.gate, self.started_at))
    }

    /// Labels and their texts. A row with no label goes on from the last.
    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let episode = &self.episode;
        let mut rows = vec![("ran out", shortage(episode))];
        for (rank, suspect) in episode.suspects.iter().take(MAX_SHOWN).enumerate() {
            rows.push((["cause", "also"].get(rank).unwrap_or(&""), growth(suspect, episode)));
            rows.extend(suspect.statement.iter().map(|text| ("", format!("  {text}"))));
        }
        if episode.suspects.is_empty() {
            rows.push(("cause", no_suspect(episode).into()));
        }
        if episode.connections_per_second.before.is_none() {
            rows.push(("", "(the daemon had seen no calm time to compare with)".into()));
        }
        rows.extend(episode.pileup.iter().flat_map(pileup));
        rows.push(("the gate", deeds(episode.actions, episode.levers)));
        let advice = if episode.ongoing { "try" } else { "next time" };
        let labels = [advice].into_iter().chain(std::iter::repeat(""));
        rows.extend(labels.zip(self.commands.clone()));
        rows.into_iter().map(|(label, text)| (label, printable(&text))).collect()
    }

    /// All of it on one line, for the log.
    pub fn line(&self) -> String {
        let rows = self.rows().into_iter().map(|(label, text)| match label {
            "" => format!(" | {}", text.trim_start()),
            _ => format!("; {label}: {text}"),
        });
        self.headline() + &String::from_iter(rows)
    }
}

/// Rows as an [`Entry`]'s are.
pub fn pileup(pileup: &Pileup) -> Vec<(&'static str, String)> {
    let mut rows = vec![("locks", format!("{} sessions in a queue for locks", pileup.waiting))];
    let Some(it) = &pileup.blocker else {
        let text = "no client's transaction is old enough; ask `pg_blocking_pids`";
        return [rows, vec![("blocker", text.into())]].concat();
    };
    let state = if it.idle { "idle in a transaction" } else { "in a transaction" };
    let (pid, age) = (it.pid, span(it.transaction_seconds));
    rows.push(("blocker", format!("likely PID {pid}, the oldest: {state} that is {age} old")));
    let from = it.address.map_or(String::new(), |address| format!(", address {address}"));
    let (user, database, application) = (&it.user, &it.database, &it.application);
    rows.push((
        "",
        format!("user {user:?}, database {database:?}, application {application:?}{from}"),
    ));
    if let (Some(shape), Some(text)) = (&it.shape, &it.statement) {
        rows.push(("", format!("its last shape, {shape}: {text}")));
    }
    rows.into_iter().map(|(label, text)| (label, printable(&text))).collect()
}

fn shortage(episode: &Episode) -> String {
    let Episode { cpus, cpu_usage, stretch, .. } = *episode;
    let plural = if cpus == 1.0 { "" } else { "s" };
    let usage = format!("the database used {} of its {cpus} CPU{plural}", percent(cpu_usage));
    let slowdown = format!("work took {stretch:.0} times as long");
    match episode.resource {
        Resource::Cpus if stretch < 1.5 => format!("CPU time: {usage}"),
        Resource::Cpus => format!("CPU time: {usage}, and {slowdown}"),
        Resource::SharedCpus => {
            format!("CPU time, lost to other programs or a quota: {usage}, yet {slowdown}")
        }
        Resource::Connections => {
            let count = episode.connections.map(|it| format!("{} of {}", it.in_use, it.limit));
            format!("the server's connections: {} were in use", count.as_deref().unwrap_or("all"))
        }
        Resource::Disk => {
            let DiskUse { queue, depth, .. } = episode.disk.unwrap_or_default();
            format!("the disk: {queue:.0} statements waited for it, and {depth:.0} keep it busy")
        }
        Resource::Slots => format!("the gate's slots, though the CPUs had room: {usage}"),
    }
}

fn growth(suspect: &Suspect, episode: &Episode) -> String {
    let (who, rise) = (&suspect.who, suspect.rise);
    let usual = |rise: Rise, show: fn(f64) -> String| {
        rise.before.map_or(String::new(), |before| format!(", up from {}", show(before)))
    };
    match suspect.measure {
        Measure::CpuShare => {
            format!("{who} used {} of the CPUs{}", percent(rise.during), usual(rise, percent))
        }
        Measure::DiskShare => {
            format!("{who} used {} of the disk{}", percent(rise.during), usual(rise, percent))
        }
        Measure::ConnectionsHeld => format!(
            "{who} held {:.0} connections{}",
            rise.during,
            usual(rise, |held| format!("{held:.0}"))
        ),
        Measure::ConnectionsPerSecond => format!(
            "{who} opened {:.0} connections a second{}; all clients, {:.0}",
            rise.during,
            usual(rise, |rate| format!("{rate:.0}")),
            episode.connections_per_second.during
        ),
    }
}

fn no_suspect(episode: &Episode) -> &'static str {
    match episode.resource {
        Resource::SharedCpus => "not the database: look at the host's other programs",
        Resource::Connections => {
            "no address holds more than usual; look at the Unix socket's clients"
        }
        _ if episode.levers.can_refuse_statements => {
            "no shape or client grew; look for the server's own work, such as a vacuum"
        }
        _ => "no address opened more connections, and no statement was seen to grow",
    }
}

fn deeds(actions: Actions, levers: Levers) -> String {
    let Actions { shed_connections, refused_statements, parked, yielding } = actions;
    let done = [
        (shed_connections, format!("refused {shed_connections} new connections")),
        (refused_statements, format!("refused {refused_statements} statements")),
        (parked, format!("made {parked} connections and requests wait")),
        (yielding, format!("made up to {yielding} backends yield")),
    ];
    let done = Vec::from_iter(done.into_iter().filter(|&(count, _)| count > 0).map(|it| it.1));
    match done.join(", ") {
        done if !done.is_empty() => done,
        _ if levers.observing => "only observed".into(),
        _ => "did nothing".into(),
    }
}

fn remedies(episode: &Episode) -> Vec<String> {
    let levers = episode.levers;
    let mut commands = Vec::new();
    if episode.resource == Resource::SharedCpus {
        return commands;
    }
    commands.extend(levers.observing.then(|| "set mode=enforce".into()));
    commands.extend((episode.resource == Resource::Slots).then(|| "set limit=auto".into()));
    // A storm is shed with no more being asked.
    if let Some(cause) = episode
        .suspects
        .first()
        .filter(|it| matches!(it.measure, Measure::CpuShare | Measure::DiskShare))
        && levers.can_refuse_statements
    {
        let width = episode.disk.map_or(episode.cpus, |disk| disk.depth);
        let (name, limit) = (quoted(&cause.who.name()), (THROTTLED_SHARE * width).ceil());
        commands.push(match Kind::of(&cause.who) {
            Kind::Shape => format!("throttle {name} {limit}"),
            kind => format!("throttle --{} {name} {limit}", kind.label()),
        });
        commands.extend((!levers.may_refuse_statements).then(|| "set refuse=statements".into()));
    }
    commands
}

/// What `status` says in place of its usual sentence.
pub fn unhelped(reason: Unhelped, health: &Health, is_yielding: bool) -> String {
    let beyond = if is_yielding { " beyond making long statements yield" } else { "" };
    let cause = match reason {
        Unhelped::ConnectionsUsedUp => return CONNECTIONS_USED_UP.into(),
        Unhelped::OtherPrograms => {
            "other programs or a quota take the CPUs; put such programs in a class with `elastic = true`"
        }
        Unhelped::Observing => {
            "it only observes; run `dbweir set mode=enforce`, and see `dbweir why`"
        }
        Unhelped::BreakerOpen => "its breaker is open; see the runbook's DbweirBreakerOpen",
        Unhelped::CannotRefuseStatements => {
            "the load comes over open connections, and it cannot refuse this server's statements; see `dbweir why`, and on a SQL server try a fixed limit, as in `dbweir set limit=8`"
        }
        Unhelped::MayNotRefuseStatements => {
            "the load comes over open connections, and it may refuse only new ones; run `dbweir set refuse=statements`, or see `dbweir why`"
        }
        Unhelped::ExemptStatements => {
            "the load is work that it does not refuse, such as maintenance or a patient class's; see `dbweir why`"
        }
    };
    let how = if health.disk.is_bottleneck() {
        format!("with {:.0} statements waiting for the disk", health.disk.queue)
    } else {
        format!("at a stretch of {:.0}", health.stretch)
    };
    format!(
        "The database is saturated, {how}, and the gate is not helping{beyond}, because {cause}."
    )
}

/// What a throttle with this limit does to its target.
pub fn cap(limit: u32) -> String {
    if limit == 0 { "is blocked".into() } else { format!("is throttled to {limit} at once") }
}

/// Samples can add up to a little more than there is.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.min(1.0))
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

pub fn span(seconds: f64) -> String {
    humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
}

/// A client chose this name, and an operator will paste it into root's shell.
fn quoted(name: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-.:/".contains(letter);
    if !name.is_empty() && name.chars().all(is_plain) {
        name.into()
    } else {
        format!("'{}'", name.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_a_quoted_name_as_that_name() {
        for name in
            ["web", "", "a b", "it's", "$(echo x)", "`echo x`; #", "*", "~", "a\\", "отчёты"]
        {
            let script = format!("printf '[%s]' {}", quoted(name));
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("[{name}]"));
        }
    }
}
