//! The daemon as a service: what it tells its manager, and who may command it.

use std::{
    fs, io,
    os::unix::{fs::PermissionsExt, net::UnixDatagram},
    process::Command,
};

use anyhow::Result;
use lab::{
    Lab,
    gate::{GateOptions, binary},
    hosts::class,
    wait::{self, HANG},
};

use super::assert_refused;
use crate::support::unprivileged_dbweir;

#[test]
fn it_reports_ready_and_feeds_the_watchdog() -> Result<()> {
    let lab = Lab::start()?;
    let path = lab.dir().join("notify.sock");
    let manager = UnixDatagram::bind(&path)?;
    manager.set_read_timeout(Some(HANG))?;
    let variables = [format!("NOTIFY_SOCKET={}", path.display()), "WATCHDOG_USEC=1000000".into()];
    let _gate = lab.gate_with(&GateOptions { wrapper: variables.into(), ..Default::default() })?;

    let (mut heard, mut buffer) = (Vec::new(), [0; 4096]);
    wait::until("the daemon is ready and has fed the watchdog twice", || {
        let length = manager.recv(&mut buffer)?;
        heard.extend(str::from_utf8(&buffer[..length])?.lines().map(str::to_owned));
        let count = |word: &str| heard.iter().filter(|line| *line == word).count();
        Ok(count("READY=1") == 1 && count("WATCHDOG=1") >= 2)
    })
}

#[test]
fn another_user_may_not_command_it() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    assert_eq!(fs::metadata(gate.control_socket())?.permissions().mode() & 0o777, 0o660);
    for arguments in [&["status"][..], &["set", "mode=observe"], &["reload"]] {
        let mut command = unprivileged_dbweir(&lab)?;
        command.args(arguments).arg("--control-socket").arg(gate.control_socket());
        assert_refused(&mut command, &["control.sock", "root", "group"])?;
    }
    assert_eq!(gate.status()?.mode, "enforce");
    Ok(())
}

#[test]
fn a_shadowed_class_is_a_warning_in_check_and_in_the_journal() -> Result<()> {
    let lab = Lab::start()?;
    let settings =
        class("app", "from = [\"192.0.2.0/24\"]") + &class("ops", "from = [\"192.0.2.7\"]");
    let wrapper = vec!["JOURNAL_STREAM=1:1".into()];
    let gate = lab.gate_with(&GateOptions { settings, wrapper, ..Default::default() })?;
    let (log, warning) = (gate.daemon.log(), "class \"ops\" matches nobody");
    assert!(log.lines().any(|line| line.starts_with("<4>") && line.contains(warning)), "{log}");
    assert!(log.lines().any(|line| line.starts_with("<6>")), "{log}");

    let check = Command::new(binary()?).arg("check").arg(lab.dir().join("dbweir.toml")).output()?;
    assert!(
        check.status.success() && str::from_utf8(&check.stderr)?.contains(warning),
        "{check:?}"
    );
    Ok(())
}

#[test]
fn a_closed_pipe_is_no_error() -> Result<()> {
    let lab = Lab::start()?;
    let gate = lab.gate()?;
    for words in [&["status"][..], &["status", "--json"], &["set", "limit=9"]] {
        let (_, writer) = io::pipe()?;
        let output = gate.command(words[0])?.args(&words[1..]).stdout(writer).output()?;
        assert!(output.status.success() && output.stderr.is_empty(), "{words:?}: {output:?}");
    }
    Ok(())
}
