//! Refusals when the daemon or the server comes and goes.

use std::{fs, process::Command, thread};

use anyhow::Result;
use lab::{
    Lab,
    gate::GateOptions,
    process::{Run, Signal},
    wait,
};

use super::{ENDLESS_WRITE, QUICK_WRITE, SETTING, is_refused, jam, refused_session, refusing};
use crate::support::ms;

#[test]
fn they_end_within_half_a_second_of_a_freeze_or_a_kill() -> Result<()> {
    let lab = Lab::start()?;
    let mut gate = refusing(&lab, "")?;
    let _jam = jam(&lab, &gate, &lab.target(), ENDLESS_WRITE)?;
    let mut session = refused_session(&lab, &lab.target())?;
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        wait::until("the write is refused", || is_refused(session.query(QUICK_WRITE)))?;
        gate.daemon.signal(signal)?;
        thread::sleep(ms(500));
        session.query(QUICK_WRITE)?;
        if signal == Signal::SIGSTOP {
            gate.daemon.signal(Signal::SIGCONT)?;
        }
    }
    Ok(())
}

#[test]
fn the_probe_follows_an_upgrade_and_a_restart() -> Result<()> {
    let mut lab = Lab::start()?;
    let gate = refusing(&lab, "")?;
    // As a package manager does it: the running server keeps the old file.
    let (program, next) = (lab.database.executable()?, lab.dir().join("next"));
    Command::new("cp").arg(&program).arg(&next).run()?;
    fs::rename(next, program)?;
    for is_last in [false, true] {
        let _jam = jam(&lab, &gate, &lab.target(), ENDLESS_WRITE)?;
        refused_session(&lab, &lab.target())?;
        if !is_last {
            lab.restart_in_new_cgroup()?;
            wait::until("the old overload is forgotten", || {
                Ok(gate.status().is_ok_and(|status| !status.statements.shedding))
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_daemon_that_may_not_signal_says_so_and_goes_on() -> Result<()> {
    let lab = Lab::start()?;
    let wrapper = ["setpriv", "--bounding-set=-kill"].map(String::from);
    let options = GateOptions {
        settings: SETTING.into(),
        wrapper: wrapper.clone().into(),
        ..Default::default()
    };
    let gate = lab.gate_with(&options)?;
    let status = gate.wait_until("it knows", |status| status.statements.unrefusable.is_some())?;
    assert!(status.statements.unrefusable.unwrap().contains("CAP_KILL"));
    assert_eq!(status.statements.unreadable, None);
    assert!(gate.command("status")?.run()?.contains("CAP_KILL"));
    assert_eq!(lab.ask("SELECT 1")?, ["1"]);
    Ok(())
}
