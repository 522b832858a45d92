//! A throw-away PostgreSQL, from Debian's binaries.

use std::{
    fs,
    os::unix::fs::chown,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use anyhow::{Context, Result};

use crate::{
    place::{Place, nobody},
    process::{Process, Run, Signal},
    scope::Scope,
};

pub const PORT: u16 = 5432;
pub const SUPERUSER: &str = "postgres";
pub const DATABASE: &str = "postgres";

/// Nothing here runs in the background or waits for a disk, so that runs can be compared.
const SETTINGS: &str = "
    max_connections = 1000
    unix_socket_directories = ''
    dynamic_shared_memory_type = sysv
    fsync = off
    full_page_writes = off
    autovacuum = off
    jit = off
    max_parallel_workers_per_gather = 0
";

/// The wire has no one on it but the lab's own hosts.
const ACCESS: &str = "host all all all trust\nhost replication all all trust\n";

#[derive(Clone, Copy, Debug)]
pub enum Listen {
    V4,
    V6,
    /// One listener for each family, which is PostgreSQL's own way.
    Both,
    /// One IPv6 listener that takes IPv4 clients too.
    DualStack,
}

pub struct Postgres {
    postmaster: Process,
    launch: Launch,
}

struct Launch {
    place: Place,
    bin: PathBuf,
    dir: PathBuf,
    listen: Listen,
}

impl Postgres {
    pub(crate) fn start(place: Place, dir: &Path, listen: Listen) -> Result<Self> {
        let bin = bin_dir().context("PostgreSQL is not installed: run `cargo xtask setup`")?;
        let launch = Launch { place, bin, dir: dir.into(), listen };
        Command::new("cp").arg("-a").arg(launch.template()?).arg(launch.data()).run()?;
        Ok(Self { postmaster: launch.postmaster()?, launch })
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.launch.bin.join(name)
    }

    /// Signals the postmaster alone, not its backends.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.postmaster.signal(signal)
    }

    /// What the server has logged since its last start.
    pub fn log(&self) -> String {
        self.postmaster.log()
    }

    /// Ends every session, and starts again in the same cgroup.
    pub fn restart(&mut self) -> Result<()> {
        self.stop()?;
        self.postmaster = self.launch.postmaster()?;
        Ok(())
    }

    pub(crate) fn restart_in(&mut self, cgroup: PathBuf) -> Result<()> {
        self.stop()?;
        fs::remove_dir(self.launch.place.cgroup()).context("cannot remove the old cgroup")?;
        self.launch.place = self.launch.place.in_cgroup(cgroup);
        self.postmaster = self.launch.postmaster()?;
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.postmaster.signal(Signal::SIGINT)?;
        self.postmaster.finish()?;
        Ok(())
    }
}

impl Launch {
    fn data(&self) -> PathBuf {
        self.dir.join("data")
    }

    /// A fresh cluster, made once for all the labs of this process.
    fn template(&self) -> Result<&'static Path> {
        static TEMPLATE: OnceLock<Scope> = OnceLock::new();
        if let Some(made) = TEMPLATE.get() {
            return Ok(made.dir());
        }
        let scope = Scope::new()?;
        let (data, user) = (scope.dir(), nobody()?);
        chown(data, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
        self.place
            .unprivileged(self.bin.join("initdb"))?
            .args(["--no-sync", "--auth=trust", "--no-locale", "--username", SUPERUSER])
            .arg(data)
            .run()?;
        fs::write(data.join("postgresql.conf"), SETTINGS)?;
        fs::write(data.join("pg_hba.conf"), ACCESS)?;
        Ok(TEMPLATE.get_or_init(|| scope).dir())
    }

    fn postmaster(&self) -> Result<Process> {
        let addresses = match self.listen {
            Listen::V4 => "0.0.0.0",
            Listen::V6 | Listen::DualStack => "::",
            Listen::Both => "*",
        };
        let mut command = self.place.unprivileged(self.bin.join("postgres"))?;
        command.args(["-h", addresses, "-p", &PORT.to_string(), "-D"]).arg(self.data());
        command.env("LD_LIBRARY_PATH", private_libssl(&self.bin.join("postgres"), &self.dir)?);
        if let Listen::DualStack = self.listen {
            command.env("LD_PRELOAD", self.dual_stack_library()?);
        }
        let mut postmaster = Process::start(&mut command, &self.dir)?;
        postmaster.wait_for_log("ready to accept connections")?;
        Ok(postmaster)
    }

    fn dual_stack_library(&self) -> Result<PathBuf> {
        let (source, library) = (self.dir.join("dual_stack.c"), self.dir.join("dual_stack.so"));
        fs::write(&source, include_str!("dual_stack.c"))?;
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).run()?;
        Ok(library)
    }
}

/// Copies the libssl that a server links, once for each lab, and gives the copy's directory. The
/// gate probes the file that its server has mapped, and a probe affects all who map that file.
fn private_libssl(server: &Path, dir: &Path) -> Result<PathBuf> {
    let private = dir.join("lib");
    if !private.exists() {
        let libraries = Command::new("ldd").arg(server).run()?;
        let shared = libraries.split_whitespace().find(|word| word.contains("/libssl.so"));
        let shared = Path::new(shared.context("the server does not link libssl")?);
        fs::create_dir(&private)?;
        fs::copy(shared, private.join(shared.file_name().unwrap_or_default()))?;
    }
    Ok(private)
}

/// The programs of the newest server that is installed.
pub fn bin_dir() -> Option<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
    let (_, bin) = versions
        .filter_map(|entry| {
            let major: u32 = entry.file_name().to_str()?.parse().ok()?;
            Some((major, entry.path().join("bin")))
        })
        .filter(|(_, bin)| bin.join("postgres").exists())
        .max()?;
    Some(bin)
}
