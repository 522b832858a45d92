//! A throw-away PostgreSQL, from Debian's binaries.

mod pair;
mod shim;

use std::{
    env, fs,
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use anyhow::{Context, Result};

pub use programs::{PASSWORD, SUPERUSER, postgres_bin as bin_dir};

pub(crate) use shim::Shim;

use crate::{
    certificates::Certificates,
    libssl,
    place::{Place, give_to_server},
    process::{Process, Run, Signal},
    scope::Scope,
    wire::tls::Version,
};

pub const PORT: u16 = 5432;
pub const DATABASE: &str = "postgres";

/// Nothing here runs in the background or waits for a disk, so that runs can be compared.
const SETTINGS: &str = "
    max_connections = 1000
    dynamic_shared_memory_type = sysv
    fsync = off
    full_page_writes = off
    autovacuum = off
    jit = off
    max_parallel_workers_per_gather = 0
";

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

#[derive(Clone)]
struct Launch {
    place: Place,
    bin: PathBuf,
    dir: PathBuf,
    listen: Listen,
    tls: Option<(Version, Certificates)>,
    /// A compiled [`Shim`].
    preload: Option<PathBuf>,
}

impl Postgres {
    pub(crate) fn start(
        place: Place,
        dir: &Path,
        listen: Listen,
        tls: Option<Version>,
        addresses: [IpAddr; 2],
    ) -> Result<Self> {
        let bin = bin_dir().context("PostgreSQL is not installed: run `cargo xtask setup`")?;
        let mut launch = Launch { place, bin, dir: dir.into(), listen, tls: None, preload: None };
        if let Listen::DualStack = listen {
            launch.preload = Some(Shim::DualStack.compile(dir)?);
        }
        Command::new("cp").arg("-a").arg(launch.template()?).arg(launch.data()).run()?;
        if let Some(version) = tls {
            let certificates = Certificates::issue(dir, addresses)?;
            give_to_server(&certificates.server_key)?;
            launch.tls = Some((version, certificates));
        }
        // The wire has no one on it but the lab's own hosts, so a password is only for realism.
        let method = if tls.is_some() { "scram-sha-256" } else { "trust" };
        let access = format!("host all all all {method}\nhost replication all all {method}\n");
        fs::write(launch.data().join("pg_hba.conf"), access + "local all all trust\n")?;
        fs::create_dir(launch.sockets())?;
        give_to_server(&launch.sockets())?;
        Ok(Self { postmaster: launch.postmaster()?, launch })
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.launch.bin.join(name)
    }

    /// The one version that the server speaks, if it has TLS on.
    pub fn tls(&self) -> Option<Version> {
        self.launch.tls.as_ref().map(|(version, _)| *version)
    }

    pub fn certificates(&self) -> Result<&Certificates> {
        Ok(&self.launch.tls.as_ref().context("this server has TLS off")?.1)
    }

    /// The private copy of libssl that the server loads when it starts.
    pub fn libssl(&self) -> Result<PathBuf> {
        self.launch.private_libssl()
    }

    /// The private copy of the server's program.
    pub fn executable(&self) -> Result<PathBuf> {
        self.launch.private_server()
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
        self.start_again()
    }

    /// Restarts with these lines added to `postgresql.conf`, where they override the lab's own.
    pub fn restart_with_settings(&mut self, settings: &str) -> Result<()> {
        let file = self.launch.data().join("postgresql.conf");
        fs::write(&file, format!("{}\n{settings}\n", fs::read_to_string(&file)?))?;
        self.restart()
    }

    /// Where its Unix socket is: a value for `PGHOST`.
    pub fn socket_dir(&self) -> PathBuf {
        self.launch.sockets()
    }

    /// The shim stays for all later starts.
    pub(crate) fn restart_with(&mut self, shim: Shim) -> Result<()> {
        self.stop()?;
        self.launch.preload = Some(shim.compile(&self.launch.dir)?);
        self.start_again()
    }

    pub(crate) fn restart_in(&mut self, cgroup: PathBuf) -> Result<()> {
        self.stop()?;
        fs::remove_dir(self.launch.place.cgroup()).context("cannot remove the old cgroup")?;
        self.launch.place = self.launch.place.in_cgroup(cgroup);
        self.start_again()
    }

    pub fn start_again(&mut self) -> Result<()> {
        self.postmaster = self.launch.postmaster()?;
        Ok(())
    }

    pub fn stop(&mut self) -> Result<()> {
        self.postmaster.signal(Signal::SIGINT)?;
        self.postmaster.finish()?;
        Ok(())
    }
}

impl Launch {
    fn data(&self) -> PathBuf {
        self.dir.join("data")
    }

    fn sockets(&self) -> PathBuf {
        self.dir.join("sockets")
    }

    /// A fresh cluster, made once for all the labs of this process.
    fn template(&self) -> Result<&'static Path> {
        static TEMPLATE: OnceLock<Scope> = OnceLock::new();
        if let Some(made) = TEMPLATE.get() {
            return Ok(made.dir());
        }
        let scope = Scope::new()?;
        let (data, password) = (scope.dir(), self.dir.join("password"));
        fs::write(&password, PASSWORD)?;
        give_to_server(&password)?;
        give_to_server(data)?;
        self.place
            .unprivileged(self.bin.join("initdb"))?
            .args(["--no-sync", "--auth=scram-sha-256", "--no-locale", "--username", SUPERUSER])
            .arg("--pwfile")
            .arg(password)
            .arg(data)
            .run()?;
        fs::write(data.join("postgresql.conf"), SETTINGS)?;
        Ok(TEMPLATE.get_or_init(|| scope).dir())
    }

    fn postmaster(&self) -> Result<Process> {
        let addresses = match self.listen {
            Listen::V4 => "0.0.0.0",
            Listen::V6 | Listen::DualStack => "::",
            Listen::Both => "*",
        };
        let mut command = self.place.unprivileged(self.private_server()?)?;
        command.args(["-h", addresses, "-p", &PORT.to_string(), "-D"]).arg(self.data());
        command.arg("-k").arg(self.sockets());
        self.private_libssl()?;
        let libraries = [self.libraries(), self.bin.with_file_name("lib")];
        command.env("LD_LIBRARY_PATH", env::join_paths(libraries)?);
        command.envs(self.preload.iter().map(|library| ("LD_PRELOAD", library)));
        if let Some((version, certificates)) = &self.tls {
            command.args([
                "--ssl=on".into(),
                format!("--ssl_min_protocol_version={}", version.name()),
                format!("--ssl_max_protocol_version={}", version.name()),
                format!("--ssl_cert_file={}", certificates.server.display()),
                format!("--ssl_key_file={}", certificates.server_key.display()),
            ]);
        }
        let mut postmaster = Process::start(&mut command, &self.dir)?;
        postmaster.wait_for_log("database system is ready to accept")?;
        let pid_file = fs::read_to_string(self.data().join("postmaster.pid"))?;
        libssl::check_private(pid_file.lines().next().unwrap_or_default(), &self.libraries())?;
        Ok(postmaster)
    }

    /// The gate probes the file that its server runs, and a probe affects all who run that file.
    /// From a folder that is not called `bin`, the copy finds the original's other files.
    fn private_server(&self) -> Result<PathBuf> {
        let folder = self.dir.join("server");
        let private = folder.join("postgres");
        if !private.exists() {
            fs::create_dir_all(folder)?;
            // A child that another thread forks would inherit a descriptor of ours that is open
            // for writing, and then the file could not be run.
            Command::new("cp").arg(self.bin.join("postgres")).arg(&private).run()?;
        }
        Ok(private)
    }

    fn libraries(&self) -> PathBuf {
        self.dir.join("lib")
    }

    fn private_libssl(&self) -> Result<PathBuf> {
        libssl::copy_for(&self.bin.join("postgres"), &self.libraries())
    }
}
