//! Makes a `.deb` with cargo-deb, and of its files a tarball and an `.rpm`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use programs::Run;

use crate::{setup, shell};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The part of the manual's page on configuration that is `dbweir.toml(5)` begins here.
const FILE_FORMAT: &str = "## The file";

pub struct Packages {
    pub deb: PathBuf,
    tarball: PathBuf,
    rpm: PathBuf,
}

pub fn run() -> Result<()> {
    let Packages { deb, tarball, rpm } = build(&shell::build()?)?;
    [deb, tarball, rpm].iter().for_each(|path| println!("{}", path.display()));
    Ok(())
}

/// Replaces whatever is in `target/package`.
pub fn build(binary: &Path) -> Result<Packages> {
    let cargo_deb = setup::install_packagers()?;
    generate(binary, &emptied("release/packaged")?)?;
    let out = emptied("package")?;
    let mut command = Command::new(cargo_deb);
    command.args(["--package=dbweir", "--no-build", "--fast", "--compress-type=gz", "--output"]);
    let deb = PathBuf::from(command.arg(&out).current_dir(programs::workspace()).run()?.trim());

    let scratch = tempfile::tempdir_in(&out)?;
    let name = format!("dbweir-{VERSION}");
    let tree = scratch.path().join(&name);
    Command::new("dpkg-deb").arg("--extract").args([&deb, &tree]).run()?;
    // The .deb leaves this to its postinst.
    fs::create_dir_all(tree.join("etc/dbweir"))?;
    fs::copy(tree.join("usr/share/dbweir/dbweir.toml"), tree.join("etc/dbweir/dbweir.toml"))?;
    let architecture = Command::new("dpkg").arg("--print-architecture").run()?;
    let tarball = out.join(format!("{name}-linux-{}.tar.gz", architecture.trim()));
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=root:0", "--group=root:0", "--file"]);
    tar.arg(&tarball).arg(name).current_dir(&scratch).run()?;
    Ok(Packages { rpm: rpm(&tree, scratch.path(), &out)?, deb, tarball })
}

fn emptied(dir: &str) -> Result<PathBuf> {
    let dir = shell::target_dir()?.join(dir);
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    fs::create_dir_all(&dir)?;
    Ok(dir)
}

/// Writes the files that `gate-user/Cargo.toml` expects in `dir`.
fn generate(binary: &Path, dir: &Path) -> Result<()> {
    let mut strip = Command::new("strip");
    strip.args(["--remove-section=.comment", "-o"]).arg(dir.join("dbweir")).arg(binary).run()?;
    Command::new(binary).arg("generate").arg(dir).run()?;

    let page = fs::read_to_string(programs::workspace().join("docs/configuration.md"))?;
    let (_, format) = page.split_once(FILE_FORMAT).context("the manual's headings have changed")?;
    let text = format!("## Name\n\ndbweir.toml - the gates of dbweir(1)\n\n## Description{format}");
    fs::write(dir.join("dbweir.toml.md"), text.replace("\n##", "\n#").replacen("##", "#", 1))?;
    let mut lowdown = Command::new("lowdown");
    lowdown.args(["-s", "-tman", "-Mtitle=dbweir.toml", "-Msection=5", "--nroff-nolinks"]);
    lowdown.args(["-o", "dbweir.toml.5", "dbweir.toml.md"]).current_dir(dir).run()?;
    let options = ["--best", "--no-name", "--recursive", "man", "dbweir.toml.5"];
    Command::new("gzip").args(options).current_dir(dir).run().map(drop)
}

fn rpm(tree: &Path, scratch: &Path, out: &Path) -> Result<PathBuf> {
    let name = format!("dbweir-{VERSION}-1.{}.rpm", std::env::consts::ARCH);
    let mut command = Command::new("rpmbuild");
    for (key, value) in [("tree", tree), ("_topdir", scratch), ("_rpmdir", out)] {
        command.arg("--define").arg(format!("{key} {}", value.display()));
    }
    command.args(["--define", &format!("dbweir_version {VERSION}")]);
    command.args(["--define", &format!("_rpmfilename {name}"), "--nodeps", "-bb"]);
    command.arg(programs::workspace().join("packaging/dbweir.spec")).run()?;
    Ok(out.join(name))
}
