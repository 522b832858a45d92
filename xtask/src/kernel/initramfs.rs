//! A guest's only file system: the gate, its tests, and copies of all that a lab runs.

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use nix::unistd::{User, geteuid};
use programs::{PASSWORD, Run, SUPERUSER};
use tempfile::{NamedTempFile, TempDir};

use crate::guest::{Architecture, Kernel};

/// Those that busybox lacks, or has too little of.
const PROGRAMS: [&str; 5] = ["ip", "ldd", "openssl", "setpriv", "unshare"];

/// In the order in which they must be loaded.
const MODULES: [&str; 3] = ["inet_diag", "tcp_diag", "veth"];

/// The real one would take most of a guest's time, so this hands out the cluster that the host made.
const INITDB: &str = "#!/bin/sh\nfor data; do :; done\nexec cp -a /cluster/. \"$data\"\n";

/// The system that a guest's programs and libraries are copied from.
#[derive(Clone, Copy)]
pub struct Source<'s> {
    pub root: &'s Path,
    pub architecture: Architecture,
}

impl Source<'_> {
    fn file(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        Ok(self.root.join(path.as_ref().strip_prefix("/")?))
    }

    /// Its path within the system.
    fn find(&self, dirs: &[&str], name: &str) -> Result<PathBuf> {
        let mut paths = dirs.iter().map(|dir| Path::new(dir).join(name));
        let found = paths.find(|path| self.file(path).is_ok_and(|file| file.exists()));
        found.with_context(|| format!("{name} is missing"))
    }

    fn library(&self, name: &str) -> Result<PathBuf> {
        let dirs = match self.architecture {
            Architecture::Amd64 => ["/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu"],
            Architecture::Arm64 => ["/lib/aarch64-linux-gnu", "/usr/lib/aarch64-linux-gnu"],
        };
        self.find(&dirs, name)
    }
}

/// With no tests, the guest runs `dbweir doctor`.
pub fn build(
    source: Source,
    kernels: &[Kernel],
    binary: &Path,
    tests: Option<&Path>,
) -> Result<NamedTempFile> {
    let root = Root { dir: tempfile::tempdir()?, source };
    fs::set_permissions(&root.dir, Permissions::from_mode(0o755))?;
    root.write("/init", include_str!("init.sh"))?;
    root.write("/etc/passwd", "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")?;
    root.install(binary, "/usr/bin/dbweir")?;
    root.install_programs("/bin", &["busybox"])?;
    if let Some(tests) = tests {
        root.install(tests, "/usr/bin/tests")?;
        root.install_programs("/bin", &["bash"])?;
        root.install_programs("/usr/bin", &PROGRAMS)?;
        root.copy(&source.file("/etc/ssl/openssl.cnf")?, "/usr/lib/ssl/openssl.cnf")?;
        root.add_postgres()?;
    }
    for kernel in kernels {
        for (order, name) in MODULES.iter().enumerate() {
            let module = kernel.module(name)?;
            let file = module.file_name().unwrap_or_default().display();
            root.copy(&module, format!("/modules/{}/{order}-{file}", kernel.release))?;
        }
    }

    let archive = NamedTempFile::new()?;
    Command::new("sh")
        .args(["-c", "find . | busybox cpio -o -H newc -R 0:0"])
        .current_dir(&root.dir)
        .stdout(archive.reopen()?)
        .run()?;
    Ok(archive)
}

/// The guest's files, before they are packed.
struct Root<'s> {
    dir: TempDir,
    source: Source<'s>,
}

impl Root<'_> {
    /// Where a path of the guest is on the host, with the directories above it made.
    fn place(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let place = self.dir.path().join(path.as_ref().strip_prefix("/")?);
        fs::create_dir_all(place.parent().unwrap_or(&place))?;
        Ok(place)
    }

    fn write(&self, path: impl AsRef<Path>, text: &str) -> Result<()> {
        let place = self.place(path)?;
        fs::write(&place, text)?;
        Ok(fs::set_permissions(place, Permissions::from_mode(0o755))?)
    }

    fn copy(&self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        Command::new("cp").arg("-RLT").arg(from).arg(self.place(to)?).run().map(drop)
    }

    fn mirror(&self, path: impl AsRef<Path>) -> Result<()> {
        self.copy(&self.source.file(&path)?, &path)
    }

    /// Copies a program, and the libraries that it links.
    fn install(&self, program: &Path, to: impl AsRef<Path>) -> Result<()> {
        self.copy(program, to)?;
        // It fails for a script. Unlike `ldd`, it reads programs of any architecture.
        let mut readelf = Command::new("readelf");
        let about = readelf.args(["--dynamic", "--segments"]).arg(program).env("LC_ALL", "C").run();
        let about = about.unwrap_or_default();
        let needed = about.lines().filter_map(|line| {
            let marks = ["Shared library: [", "program interpreter: "];
            marks.iter().find_map(|mark| line.split_once(mark))?.1.strip_suffix(']')
        });
        for name in needed {
            let library = self.source.library(name)?;
            if !self.place(&library)?.exists() {
                self.install(&self.source.file(&library)?, &library)?;
            }
        }
        Ok(())
    }

    fn install_programs(&self, dir: &str, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| {
            let program = self.source.find(&["/usr/bin", "/bin"], name)?;
            self.install(&self.source.file(program)?, Path::new(dir).join(name))
        })
    }

    fn add_postgres(&self) -> Result<()> {
        let bin = programs::postgres_bin().context("PostgreSQL is not installed")?;
        for program in ["postgres", "psql"].map(|name| bin.join(name)) {
            self.install(&self.source.file(&program)?, &program)?;
        }
        fs::create_dir(self.place(bin.with_file_name("lib"))?)?;
        self.mirror("/usr/share/postgresql")?;
        self.write(bin.join("initdb"), INITDB)?;

        let scratch = tempfile::tempdir()?;
        fs::write(scratch.path().join("password"), PASSWORD)?;
        let mut initdb = Command::new(bin.join("initdb"));
        initdb.args(["--no-sync", "--no-locale", "--wal-segsize=1", "--auth=scram-sha-256"]);
        initdb.args(["--username", SUPERUSER, "--pwfile=password", "cluster"]);
        if geteuid().is_root() {
            // It refuses to run as root.
            let nobody = User::from_name("nobody")?.context("there is no user named nobody")?;
            Command::new("chown").args(["-R", "nobody"]).arg(scratch.path()).run()?;
            initdb.uid(nobody.uid.as_raw()).gid(nobody.gid.as_raw());
        }
        initdb.current_dir(&scratch).run()?;
        self.copy(&scratch.path().join("cluster"), "/cluster")
    }
}
