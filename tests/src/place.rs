//! Where a process runs: its host, its cgroup and its CPU.

use std::{
    env,
    ffi::{CString, OsStr},
    os::unix::{ffi::OsStrExt, fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use nix::{
    fcntl::{OFlag, open},
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::stat::Mode,
    unistd::{Pid, User, setsid, write},
};

use crate::network::Host;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub struct Cpus {
    pub server: usize,
    pub client: usize,
}

impl Cpus {
    /// The first and the last that this process may use.
    pub fn pick() -> Result<Self> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let (client, server) = cpus
            .next()
            .zip(cpus.next_back())
            .context("a lab needs two CPUs: one for the database, and one for its clients")?;
        Ok(Self { server, client })
    }
}

#[derive(Clone)]
pub struct Place {
    host: Host,
    cgroup: PathBuf,
    /// In the v1 hierarchy of the CPU controller.
    twin: Option<PathBuf>,
    cpu: usize,
}

impl Place {
    pub(crate) fn new(host: &Host, cgroup: PathBuf, cpu: usize) -> Self {
        Self { host: host.clone(), cgroup, twin: None, cpu }
    }

    pub(crate) fn in_cgroup(&self, cgroup: PathBuf) -> Self {
        Self::new(&self.host, cgroup, self.cpu)
    }

    pub(crate) fn with_twin(self, twin: Option<PathBuf>) -> Self {
        Self { twin, ..self }
    }

    pub(crate) fn on_host(&self, host: &Host) -> Self {
        Self { host: host.clone(), ..self.clone() }
    }

    pub fn cgroup(&self) -> &Path {
        &self.cgroup
    }

    /// The files that a process writes 0 to, to join this place's cgroups.
    pub(crate) fn member_lists(&self) -> impl Iterator<Item = PathBuf> {
        self.twin.iter().chain([&self.cgroup]).map(|cgroup| cgroup.join("cgroup.procs"))
    }

    /// Moves the calling thread to this host and this CPU.
    pub(crate) fn enter(&self) -> nix::Result<()> {
        let mut cpus = CpuSet::new();
        cpus.set(self.cpu)?;
        sched_setaffinity(THIS_THREAD, &cpus)?;
        self.host.enter()
    }

    /// A command that starts here, untouched by the caller's `PG*` settings and locale.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let place = self.clone();
        let lists = Vec::from_iter(self.member_lists().map(|list| {
            CString::new(list.as_os_str().as_bytes())
                .expect("the path of an existing cgroup holds no NUL")
        }));
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "RUST_LOG"))
            .stdin(Stdio::null());
        let settle = move || {
            for members in &lists {
                write(open(members.as_c_str(), OFlag::O_WRONLY, Mode::empty())?, b"0")?;
            }
            // Like a service, it gets a session and so a scheduling group of its own.
            setsid()?;
            Ok(place.enter()?)
        };
        // SAFETY: `settle` only makes system calls. It neither allocates nor takes a lock.
        unsafe { command.pre_exec(settle) };
        command
    }

    /// Like [`Place::command`], as the user `nobody`.
    pub fn unprivileged(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let user = nobody()?;
        // In an IPC namespace of its own, a killed server leaves no shared memory behind.
        let mut command = self.command("unshare");
        command
            .args(["--ipc", "setpriv", "--clear-groups"])
            .args([format!("--reuid={}", user.uid), format!("--regid={}", user.gid)])
            .arg(program)
            .current_dir("/");
        Ok(command)
    }
}

pub(crate) fn give_to_server(path: &Path) -> Result<()> {
    let user = nobody()?;
    Ok(chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?)
}

fn nobody() -> Result<User> {
    User::from_name("nobody")?.context("there is no user named nobody")
}
