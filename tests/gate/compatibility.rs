//! What the manual of 0.2.0 gave its users still works.
//!
//! `status.json` and `metrics.txt` are what that release gave for `dbweir.toml`, cut down to the
//! first gate. The metrics keep one class, one bucket of each histogram, and no values.

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use lab::{
    Lab,
    gate::{Gate, GateOptions, METRICS, binary, gate_table},
    process::{Run, Signal},
    services::Kind,
    terminal::Terminal,
    wire::tls::Version,
};
use serde_json::Value;

/// Values of labels that no longer occur. The changelog must tell what to do about each.
const WITHDRAWN: [&str; 2] = ["holders_idle", "waiting_with_room"];

/// Each is given to `dbweir set`.
const SETTINGS: [&str; 4] = [
    "mode=observe limit=1 target=1ms drop_mode=slow grace_count=1000 newest_first=false",
    "--gate main limit=8192 target=1s drop_mode=both",
    "mode=enforce limit=auto drop_mode=jump grace_count=1 newest_first=true",
    "--gate main mode=observe",
];

fn released(file: &str) -> Result<String> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("gate/compatibility");
    Ok(fs::read_to_string(dir.join(file))?)
}

/// Runs the released config, with the lab's own cgroups and certificate in place of the host's.
fn released_gates() -> Result<(Lab, Gate)> {
    let lab = Lab::serving(&[Kind::Redis], Some(Version::Tls13))?;
    let certificates = lab.database.certificates()?;
    let config = released("dbweir.toml")?
        .replace("system.slice", &lab.cgroup().name().to_string_lossy())
        .replace("/etc/postgresql/server.crt", &certificates.server.to_string_lossy())
        .replace("/etc/postgresql/server.key", &certificates.server_key.to_string_lossy());
    let gate = Gate::from_config(&lab, &config)?;
    gate.wait_until_attached()?;
    Ok((lab, gate))
}

/// Every key of `old` is in `new` with the same type, and every word has stayed.
fn assert_keeps(path: &str, old: &Value, new: Option<&Value>) {
    match (old, new) {
        (Value::Object(old), Some(new)) => old
            .iter()
            .for_each(|(key, it)| assert_keeps(&format!("{path}.{key}"), it, new.get(key))),
        (Value::Array(old), Some(new)) => (old.iter().enumerate())
            .for_each(|(at, it)| assert_keeps(&format!("{path}[{at}]"), it, new.get(at))),
        (Value::Number(old), Some(Value::Number(new))) if old.is_f64() == new.is_f64() => {}
        (Value::String(_), Some(Value::String(_)))
            if path == ".version" || path.ends_with(".summary") => {}
        _ => assert_eq!(Some(old), new, "at {path}"),
    }
}

#[test]
fn its_config_gives_the_same_json_keys_and_metrics() -> Result<()> {
    let (lab, gate) = released_gates()?;
    let status = serde_json::from_str(&gate.command("status")?.arg("--json").run()?)?;
    assert_keeps("", &serde_json::from_str(&released("status.json")?)?, Some(&status));

    let url = format!("http://{METRICS}/metrics");
    let served = lab.server.command("curl").args(["--silent", "--fail", &url]).run()?;
    let changelog = include_str!("../../CHANGELOG.md");
    for line in released("metrics.txt")?.lines() {
        // A series is followed by its value.
        let is_served = served.lines().any(|it| it == line || it.starts_with(&format!("{line} ")));
        let is_told = WITHDRAWN.iter().any(|word| line.contains(word) && changelog.contains(word));
        assert!(is_served || is_told, "no {line} in:\n{served}");
    }
    Ok(())
}

#[test]
fn its_commands_work() -> Result<()> {
    let (lab, mut gate) = released_gates()?;
    let dbweir = |words: &[&str]| lab.server.command(binary()?).args(words).run();
    dbweir(&["check", &lab.dir().join("dbweir.toml").to_string_lossy()])?;
    for protocol in ["postgres", "mysql", "redis", "http", "tcp"] {
        let config = gate_table("main", 5432, &format!("protocol = {protocol:?}"));
        dbweir(&["check", &lab.write_file("other.toml", &config)?.to_string_lossy()])?;
    }
    dbweir(&["doctor", "--port", "5432"])?;
    gate.command("status")?.run()?;
    Terminal::open(&lab, gate.command("top")?.args(["--gate", "cache"]))?
        .wait_until("it shows that gate", |screen| screen.contains("cache (redis"))?;

    let modes =
        |gate: &Gate| anyhow::Ok(Vec::from_iter(gate.statuses()?.into_iter().map(|it| it.mode)));
    for words in SETTINGS {
        gate.command("set")?.args(words.split(' ')).run()?;
    }
    assert_eq!(modes(&gate)?, ["observe", "enforce"]);
    gate.daemon.signal(Signal::SIGHUP)?;
    gate.daemon.wait_for_log("reloaded")?;
    assert_eq!(modes(&gate)?, ["enforce", "observe"]);
    gate.command("reload")?.run().map(drop)
}

#[test]
fn its_flags_for_run_work() -> Result<()> {
    let lab = Lab::start()?;
    for (source, used) in
        [("auto", "tracepoints"), ("tracepoints", "tracepoints"), ("schedstat", "schedstat")]
    {
        // The lab adds `--port`, `--control-socket` and `--metrics-listen`.
        let arguments = ["--verbose", "--sched-source", source].map(String::from).into();
        let gate = lab.gate_with(&GateOptions { arguments, ..GateOptions::default() })?;
        let status: Value = serde_json::from_str(&gate.command("status")?.arg("--json").run()?)?;
        assert_eq!(status["gates"][0]["sched_source"], used);
    }
    Ok(())
}

#[test]
fn restore_undoes_the_quotas_in_its_journal() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let file = |name| dir.path().join(name);
    let journal = r#"[[{"V1":"CGROUP"},20000],[{"V2":"CGROUP"},null]]"#;
    for (name, text) in [
        ("control.sock.quotas", &*journal.replace("CGROUP", &dir.path().to_string_lossy())),
        ("cpu.cfs_period_us", "100000"),
        ("cpu.cfs_quota_us", "5007"),
        ("cpu.max", "5007 100000"),
    ] {
        fs::write(file(name), text)?;
    }
    Command::new(binary()?)
        .args(["restore", "--control-socket"])
        .arg(file("control.sock"))
        .run()?;
    assert_eq!(fs::read_to_string(file("cpu.cfs_quota_us"))?, "20000");
    assert_eq!(fs::read_to_string(file("cpu.max"))?, "max");
    assert!(!file("control.sock.quotas").exists());
    Ok(())
}
