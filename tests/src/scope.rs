//! A cgroup and a directory that are cleared however their owner ends.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{self, Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, Result};

const PREFIX: &str = "dbweir-lab-";

/// Waits for its input to end, then clears the cgroup `$1` and the directory `$2`. The kernel ends
/// that input when the owner dies, so a drop, Ctrl-C and `kill -9` all take this one path.
const JANITOR: &str = r#"
    trap '' HUP INT TERM
    read -r _
    echo 1 > "$1/cgroup.kill"
    while grep -q 'populated 1' "$1/cgroup.events"; do sleep 0.01; done
    rm -rf "$2"
    find "$1" -depth -type d -exec rmdir {} +
"#;

pub struct Scope {
    cgroup: PathBuf,
    dir: PathBuf,
    janitor: Child,
}

impl Scope {
    pub fn new() -> Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let root = cgroup2_mount(&mounts).context("no cgroup v2 hierarchy is mounted")?;
        sweep(root)?;
        let scope = Self::watch(root, &format!("{PREFIX}{}-{}", process::id(), serial()))?;
        for path in [&scope.cgroup, &scope.dir] {
            fs::create_dir(path).with_context(|| format!("cannot make {}", path.display()))?;
        }
        // The database's user has to get through to its own files.
        fs::set_permissions(&scope.dir, Permissions::from_mode(0o755))?;
        Ok(scope)
    }

    fn watch(root: &Path, name: &str) -> Result<Self> {
        let (cgroup, dir) = (root.join(name), env::temp_dir().join(name));
        let janitor = Command::new("sh")
            .args(["-c", JANITOR, "janitor"])
            .args([&cgroup, &dir])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self { cgroup, dir, janitor })
    }

    /// Makes a fresh cgroup, whose processes are killed with the scope.
    pub fn cgroup(&self, role: &str) -> Result<PathBuf> {
        let path = self.cgroup.join(format!("{role}-{}", serial()));
        fs::create_dir(&path)?;
        Ok(path)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // Waiting closes the janitor's input first.
        let _ = self.janitor.wait();
    }
}

fn serial() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Clears the scopes whose janitors were killed along with their owners.
fn sweep(root: &Path) -> Result<()> {
    for entry in fs::read_dir(root)? {
        let name = entry?.file_name();
        let name = name.to_string_lossy();
        if owner(&name).is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            drop(Scope::watch(root, &name)?);
        }
    }
    Ok(())
}

fn owner(name: &str) -> Option<u32> {
    name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok()
}

fn cgroup2_mount(mounts: &str) -> Option<&Path> {
    mounts.lines().find_map(|line| {
        let mut fields = line.split(' ').skip(1);
        let path = fields.next()?;
        (fields.next()? == "cgroup2").then(|| Path::new(path))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_v2_among_the_mounts_of_a_hybrid_host() {
        let v1 = "cgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\n";
        let hybrid = format!("{v1}none /sys/fs/cgroup/unified cgroup2 rw 0 0\n");
        assert_eq!(cgroup2_mount(v1), None);
        assert_eq!(cgroup2_mount(&hybrid), Some(Path::new("/sys/fs/cgroup/unified")));
    }

    #[test]
    fn only_a_scope_has_an_owner() {
        assert_eq!(owner("dbweir-lab-412-7"), Some(412));
        assert_eq!(owner("dbweir-lab-notes"), None);
        assert_eq!(owner("session-412-7"), None);
    }
}
