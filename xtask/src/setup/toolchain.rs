//! What rustc needs to compile for eBPF: the source of `core`, and bpf-linker.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use programs::Run;

use crate::shell;

const LINKER: &str = "bpf-linker@0.13.0";

/// Where the standard library's source is, under a sysroot.
const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub fn install() -> Result<()> {
    let toolchain = Toolchain::find()?;
    toolchain.install_source()?;
    toolchain.install_linker()
}

struct Toolchain {
    version: String,
    llvm_major: String,
    sysroot: PathBuf,
    /// One directory for each compiler, which the build script of `dbweir` reads.
    tools: PathBuf,
}

impl Toolchain {
    fn find() -> Result<Self> {
        let about = Command::new("rustc").arg("-vV").run()?;
        let field = |name: &str| {
            let value = about.lines().find_map(|line| line.strip_prefix(name));
            value.with_context(|| format!("`rustc -vV` prints no `{name}`"))
        };
        let version = field("release: ")?;
        let cache = match env::var_os("DBWEIR_BPF_TOOLS") {
            Some(dir) => PathBuf::from(dir),
            None => env::home_dir().context("HOME is not set")?.join(".cache/bpf-tools"),
        };
        Ok(Self {
            version: version.into(),
            llvm_major: field("LLVM version: ")?.chars().take_while(char::is_ascii_digit).collect(),
            sysroot: Command::new("rustc").args(["--print", "sysroot"]).run()?.trim().into(),
            tools: cache.join(version),
        })
    }

    fn install_source(&self) -> Result<()> {
        let prefix = self.tools.join("src");
        if prefix.join(LIBRARY).exists() {
            return Ok(());
        }
        fs::create_dir_all(&self.tools)?;
        // A link may be left over from a toolchain that has gone.
        let _ = fs::remove_file(&prefix);
        if !self.sysroot.join(LIBRARY).exists() {
            eprintln!("Installing rust-src, from which `core` is compiled for eBPF");
            if let Err(error) =
                shell::run(Command::new("rustup").args(["component", "add", "rust-src"]))
            {
                eprintln!("{error:#}; trying conda-forge");
                return self.install_conda_source(&prefix);
            }
        }
        Ok(symlink(&self.sysroot, prefix)?)
    }

    fn install_conda_source(&self, prefix: &Path) -> Result<()> {
        let downloads = self.tools.join("downloads");
        let mut create = Command::new("micromamba");
        create
            .args(["create", "--quiet", "--yes", "--no-deps", "--channel", "conda-forge"])
            .arg("--root-prefix")
            .arg(&downloads)
            .arg("--prefix")
            .arg(prefix)
            .arg(format!("rust-src={}", self.version));
        shell::run(&mut create).context("neither rustup nor micromamba could install rust-src")?;
        Ok(fs::remove_dir_all(downloads)?)
    }

    fn install_linker(&self) -> Result<()> {
        if Command::new(self.tools.join("bin/bpf-linker")).arg("--version").run().is_ok() {
            return Ok(());
        }
        eprintln!("Installing {LINKER} in {}", self.tools.display());
        self.link_llvm()?;
        shell::run(
            shell::cargo()
                // The work is done inside LLVM, so a debug build is as fast and ready sooner.
                .args(["install", LINKER, "--locked", "--force", "--debug"])
                .args(["--no-default-features", &format!("--features=llvm-{}", self.llvm_major)])
                .arg("--root")
                .arg(&self.tools)
                .env("LLVM_PREFIX", &self.tools),
        )
    }

    /// Offers the linker rustc's own LLVM, the one version sure to read rustc's bitcode.
    fn link_llvm(&self) -> Result<()> {
        let llvm = fs::read_dir(self.sysroot.join("lib"))?
            .flatten()
            .find(|entry| entry.file_name().to_string_lossy().starts_with("libLLVM.so."))
            .context("this Rust toolchain has no libLLVM of its own: use one from rustup")?;
        let lib = self.tools.join("lib");
        fs::create_dir_all(&lib)?;
        for link in [lib.join(llvm.file_name()), lib.join("libLLVM.so")] {
            let _ = fs::remove_file(&link);
            symlink(llvm.path(), link)?;
        }
        Ok(())
    }
}
