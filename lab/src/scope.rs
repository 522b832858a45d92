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

/// Waits for its input to end, then clears the cgroup `$1`, the directory `$2` and any v1 twins
/// after them. The kernel ends that input when the owner dies, so a drop, Ctrl-C and `kill -9` all take
/// this one path.
const JANITOR: &str = r#"
    trap '' HUP INT TERM
    read -r _
    echo 1 > "$1/cgroup.kill"
    while grep -q 'populated 1' "$1/cgroup.events"; do sleep 0.01; done
    rm -rf "$2"
    find "$1" ${3:+"$3"} ${4:+"$4"} -depth -type d -exec rmdir {} +
"#;

/// Where the cgroup hierarchies are mounted.
#[derive(Clone, Debug, PartialEq)]
pub struct Roots {
    pub unified: PathBuf,
    /// A hybrid host keeps the CPU controller in a v1 hierarchy.
    pub cpu: Option<PathBuf>,
    /// And the I/O controller in another.
    pub blkio: Option<PathBuf>,
}

impl Roots {
    fn among(mounts: &str) -> Option<Self> {
        let find = |kind: &str, option: &str| {
            mounts.lines().find_map(|line| match Vec::from_iter(line.split(' '))[..] {
                [_, path, its_kind, options, ..] if its_kind == kind => {
                    options.split(',').any(|it| it == option).then(|| PathBuf::from(path))
                }
                _ => None,
            })
        };
        Some(Self {
            unified: find("cgroup2", "rw")?,
            cpu: find("cgroup", "cpu"),
            blkio: find("cgroup", "blkio"),
        })
    }
}

pub struct Scope {
    roots: Roots,
    name: String,
    cgroup: PathBuf,
    dir: PathBuf,
    janitor: Child,
}

impl Scope {
    pub fn new() -> Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let roots = Roots::among(&mounts).context("no writable cgroup v2 hierarchy is mounted")?;
        sweep(&roots)?;
        let scope = Self::watch(&roots, &format!("{PREFIX}{}-{}", process::id(), serial()))?;
        for path in [&scope.cgroup, &scope.dir] {
            fs::create_dir(path).with_context(|| format!("cannot make {}", path.display()))?;
        }
        // The database's user has to get through to its own files.
        fs::set_permissions(&scope.dir, Permissions::from_mode(0o755))?;
        Ok(scope)
    }

    fn watch(roots: &Roots, name: &str) -> Result<Self> {
        let (cgroup, dir) = (roots.unified.join(name), env::temp_dir().join(name));
        let janitor = Command::new("sh")
            .args(["-c", JANITOR, "janitor"])
            .args([&cgroup, &dir])
            .args(roots.cpu.iter().chain(&roots.blkio).map(|root| root.join(name)))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self { roots: roots.clone(), name: name.into(), cgroup, dir, janitor })
    }

    /// Makes a fresh cgroup, whose processes are killed with the scope.
    pub fn cgroup(&self, role: &str) -> Result<PathBuf> {
        let path = self.cgroup.join(format!("{role}-{}", serial()));
        fs::create_dir(&path)?;
        Ok(path)
    }

    pub fn roots(&self) -> &Roots {
        &self.roots
    }

    /// The scope's own cgroup, relative to the roots.
    pub fn name(&self) -> &str {
        &self.name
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
fn sweep(roots: &Roots) -> Result<()> {
    for entry in fs::read_dir(&roots.unified)? {
        let name = entry?.file_name();
        let name = name.to_string_lossy();
        if owner(&name).is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            drop(Scope::watch(roots, &name)?);
        }
    }
    Ok(())
}

fn owner(name: &str) -> Option<u32> {
    name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_v2_among_the_mounts_of_a_hybrid_host() {
        let v1 = "cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0\n\
                  cgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\n";
        let hybrid = format!("{v1}none /sys/fs/cgroup/unified cgroup2 rw 0 0\n");
        assert_eq!(Roots::among(v1), None);
        let roots = Roots::among(&hybrid).unwrap();
        assert_eq!(roots.unified, Path::new("/sys/fs/cgroup/unified"));
        assert_eq!(roots.cpu, Some("/sys/fs/cgroup/cpu".into()));
    }

    #[test]
    fn only_a_scope_has_an_owner() {
        assert_eq!(owner("dbweir-lab-412-7"), Some(412));
        assert_eq!(owner("dbweir-lab-notes"), None);
        assert_eq!(owner("session-412-7"), None);
    }
}
