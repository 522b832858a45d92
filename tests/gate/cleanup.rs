//! The lab itself leaves nothing behind.

use std::fs;

use anyhow::Result;
use lab::Lab;

#[test]
fn a_dropped_lab_is_gone() -> Result<()> {
    let lab = Lab::start()?;
    let mut session = lab.connect()?;
    let backend = session.value("SELECT pg_backend_pid()")?;
    let (dir, cgroup) = (lab.dir().to_owned(), lab.server.cgroup().to_owned());
    assert!(dir.exists() && cgroup.exists());
    drop(lab);
    assert!(!dir.exists() && !cgroup.parent().is_some_and(|scope| scope.exists()));
    // A process that has ended, and only waits to be reaped, has no command line.
    assert!(fs::read(format!("/proc/{backend}/cmdline")).unwrap_or_default().is_empty());
    Ok(())
}
