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

use crate::{guest::Kernel, setup};

/// Those that busybox lacks, or has too little of.
const PROGRAMS: [&str; 5] = ["ip", "ldd", "openssl", "setpriv", "unshare"];

/// In the order in which they must be loaded.
const MODULES: [&str; 3] = ["inet_diag", "tcp_diag", "veth"];

/// The real one would take most of a guest's time, so this hands out the cluster that the host made.
const INITDB: &str = "#!/bin/sh\nfor data; do :; done\nexec cp -a /cluster/. \"$data\"\n";

/// With no tests, the guest runs `dbweir doctor`.
pub fn build(kernels: &[Kernel], binary: &Path, tests: Option<&Path>) -> Result<NamedTempFile> {
    let root = Root(tempfile::tempdir()?);
    fs::set_permissions(&root.0, Permissions::from_mode(0o755))?;
    root.write("/init", include_str!("init.sh"))?;
    root.write("/etc/passwd", "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")?;
    root.install(binary, "/usr/bin/dbweir")?;
    root.install_programs("/bin", &["busybox"])?;
    if let Some(tests) = tests {
        root.install(tests, "/usr/bin/tests")?;
        root.install_programs("/bin", &["bash"])?;
        root.install_programs("/usr/bin", &PROGRAMS)?;
        root.mirror("/usr/lib/ssl/openssl.cnf")?;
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
        .current_dir(&root.0)
        .stdout(archive.reopen()?)
        .run()?;
    Ok(archive)
}

/// The guest's files, before they are packed.
struct Root(TempDir);

impl Root {
    /// Where a path of the guest is on the host, with the directories above it made.
    fn place(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let place = self.0.path().join(path.as_ref().strip_prefix("/")?);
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
        self.copy(path.as_ref(), &path)
    }

    /// Copies a program, and the libraries that it links.
    fn install(&self, program: &Path, to: impl AsRef<Path>) -> Result<()> {
        self.copy(program, to)?;
        // It fails for a script or a static program, which link none.
        let linked = Command::new("ldd").arg(program).run().unwrap_or_default();
        for library in linked.split_whitespace().filter(|word| word.starts_with('/')) {
            if !self.place(library)?.exists() {
                self.mirror(library)?;
            }
        }
        Ok(())
    }

    fn install_programs(&self, dir: &str, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| {
            let program =
                setup::find_program(name).with_context(|| format!("{name} is missing"))?;
            self.install(&program, Path::new(dir).join(name))
        })
    }

    fn add_postgres(&self) -> Result<()> {
        let bin = programs::postgres_bin().context("PostgreSQL is not installed")?;
        for program in ["postgres", "psql"].map(|name| bin.join(name)) {
            self.install(&program, &program)?;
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
