//! What concerns the whole host, and so can be tried only in a guest.

use std::{fs, os::unix::process::ExitStatusExt};

use anyhow::Result;
use lab::{
    Lab,
    process::{Run, Signal},
    wait,
};

const ROOT_CONTROLLERS: &str = "/sys/fs/cgroup/cgroup.subtree_control";

fn has_cpu_controller() -> Result<bool> {
    Ok(fs::read_to_string(ROOT_CONTROLLERS)?.contains("cpu"))
}

#[test]
#[ignore = "for a guest"]
fn the_cpu_controller_is_on_only_while_a_quota_needs_it() -> Result<()> {
    // Another test's daemon may have been killed while it had a quota.
    fs::write(ROOT_CONTROLLERS, "-cpu")?;
    let lab = Lab::start()?;
    let backup = lab.cgroup().child("jobs").child("backup").make()?;
    let bystander = lab.cgroup().child("web").child("app").make()?;
    let settings = format!("mode = \"observe\"\n{}", backup.class("backup", "elastic = true"));
    let mut gate = lab.gate_with_settings(&settings)?;
    let is_limited = || Ok(backup.quota().is_ok_and(|quota| quota.is_some()));
    assert!(!has_cpu_controller()?);

    gate.set("mode=enforce")?;
    wait::until("the quota is set", is_limited)?;
    assert!(!bystander.path().join("cpu.max").exists());
    gate.set("mode=observe")?;
    wait::until("observing turns the controller off", || Ok(!has_cpu_controller()?))?;

    gate.set("mode=enforce")?;
    wait::until("the quota is set again", is_limited)?;
    fs::remove_dir(backup.path())?;
    wait::until("the job's end turns the controller off", || Ok(!has_cpu_controller()?))?;

    fs::create_dir(backup.path())?;
    wait::until("the next job gets a quota", is_limited)?;
    // Somebody else comes to rely on the controller, though not in `jobs`.
    let weight = lab.cgroup().child("web").path().join("cpu.weight");
    fs::write(&weight, "50")?;
    gate.daemon.end(Signal::SIGKILL)?;
    gate.command("restore")?.run()?;
    assert!(!backup.path().join("cpu.max").exists());
    assert_eq!(fs::read_to_string(weight)?, "50\n");
    Ok(())
}

#[test]
#[ignore = "for a guest"]
fn no_core_is_dumped_even_into_a_pipe() -> Result<()> {
    fs::write("/proc/sys/kernel/core_pattern", "|/bin/dd of=/dev/null")?;
    let lab = Lab::start()?;
    let (mut gate, mut other) = (lab.gate()?, lab.hog(&lab.cgroup().child("hog").make()?)?);
    for (process, dumps) in [(&mut other, true), (&mut gate.daemon, false)] {
        process.signal(Signal::SIGABRT)?;
        assert_eq!(process.wait()?.core_dumped(), dumps);
    }
    Ok(())
}
