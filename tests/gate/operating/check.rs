//! `dbweir check` judges a file with no daemon and no database.

use std::{fs, process::Command};

use anyhow::Result;
use lab::{gate::binary, hosts::class, process::Run};
use tempfile::{TempDir, tempdir};

use super::{assert_refused, main_gate, plain_gate};

fn check(dir: &TempDir, config: &str) -> Result<Command> {
    let path = dir.path().join("candidate.toml");
    fs::write(&path, config)?;
    let mut command = Command::new(binary()?);
    command.arg("check").arg(path);
    Ok(command)
}

#[test]
fn good_files_pass() -> Result<()> {
    let dir = tempdir()?;
    let usual = main_gate("mode = \"observe\"\nlimit = 4\ntarget = \"30ms\"");
    for config in [
        String::new(),
        usual.replace('\n', "\r\n"),
        format!("\u{feff}{usual}"),
        main_gate(&class("ops", "from = [\"192.0.2.7\", \"2001:db8::7\", \"198.51.100.0/24\"]")),
        main_gate(&class("отчёты", "from = [\"192.0.2.7\"]")).replace("main", "注文"),
        usual + &plain_gate(7001),
    ] {
        assert_eq!(check(&dir, &config)?.run()?.lines().count(), 1, "{config}");
    }
    Ok(())
}

#[test]
fn a_bad_value_comes_with_its_line_and_cause() -> Result<()> {
    let dir = tempdir()?;
    for (settings, line, cause) in [
        ("limt = 4".into(), "line 4", "limt"),
        ("limit = 0".into(), "line 4", "limit"),
        ("mode = \"watch\"".into(), "line 4", "observe"),
        ("\ntarget = \"1h\"".into(), "line 5", "target"),
        ("\r\n\r\ngrace_count = 100000".into(), "line 6", "grace_count"),
        (class("ops", "from = [\"192.0.2.7\"]\npriority = 101"), "line 7", "priority"),
        (class("ops", "from = [\"192.0.2.0/33\"]"), "line 6", "192.0.2.0/33"),
    ] {
        assert_refused(&mut check(&dir, &main_gate(&settings))?, &["candidate.toml", line, cause])?;
    }
    Ok(())
}

#[test]
fn a_clash_comes_with_its_line_and_cause() -> Result<()> {
    let dir = tempdir()?;
    let ops = class("ops", "from = [\"192.0.2.7\"]");
    for (settings, cause) in [
        (plain_gate(5432), "5432"),
        (plain_gate(7001).replace("plain", "main"), "main"),
        (ops.repeat(2), "ops"),
    ] {
        assert_refused(&mut check(&dir, &main_gate(&settings))?, &["line ", cause])?;
    }
    Ok(())
}

#[test]
fn a_missing_file_is_named() -> Result<()> {
    let missing = tempdir()?.path().join("missing.toml");
    assert_refused(Command::new(binary()?).arg("check").arg(missing), &["missing.toml"])
}
