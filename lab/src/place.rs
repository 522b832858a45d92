//! Where a process runs: its host, its cgroup and its CPU.

use std::{
    env,
    ffi::{CString, OsStr},
    os::unix::{ffi::OsStrExt, fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::{
    fcntl::{OFlag, open},
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::stat::Mode,
    unistd::{Pid, User, setsid, write},
};

use crate::network::Host;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub struct Cpus {
    pub server: CpuSet,
    pub client: CpuSet,
}

impl Cpus {
    /// Of those that this process may use, the first for the clients and the last for the server.
    /// With `DBWEIR_ALL_CPUS` the server has all the others, and of two it has both.
    pub fn pick() -> Result<Self> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let all = Vec::from_iter((0..CpuSet::count()).filter(|&it| allowed.is_set(it) == Ok(true)));
        ensure!(
            all.len() > 1,
            "a lab needs two CPUs: one for the database, and one for its clients"
        );
        let count =
            if env::var_os("DBWEIR_ALL_CPUS").is_some() { (all.len() - 1).max(2) } else { 1 };
        let set = |cpus: &[usize]| {
            let mut set = CpuSet::new();
            cpus.iter().try_for_each(|&cpu| set.set(cpu)).map(|()| set)
        };
        Ok(Self { server: set(&all[all.len() - count..])?, client: set(&all[..1])? })
    }
}

#[derive(Clone)]
pub struct Place {
    host: Host,
    cgroup: PathBuf,
    /// In the v1 hierarchy of the CPU controller.
    twin: Option<PathBuf>,
    cpus: CpuSet,
}

impl Place {
    pub(crate) fn new(host: &Host, cgroup: PathBuf, cpus: CpuSet) -> Self {
        Self { host: host.clone(), cgroup, twin: None, cpus }
    }

    pub(crate) fn in_cgroup(&self, cgroup: PathBuf) -> Self {
        Self::new(&self.host, cgroup, self.cpus)
    }

    pub(crate) fn with_twin(self, twin: Option<PathBuf>) -> Self {
        Self { twin, ..self }
    }

    pub(crate) fn on_host(&self, host: &Host) -> Self {
        Self { host: host.clone(), ..self.clone() }
    }

    pub fn cpus(&self) -> Vec<usize> {
        (0..CpuSet::count()).filter(|&cpu| self.cpus.is_set(cpu) == Ok(true)).collect()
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
        sched_setaffinity(THIS_THREAD, &self.cpus)?;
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
