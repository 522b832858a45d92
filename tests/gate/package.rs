//! What `cargo xtask package` has made, in scratch directories and never in the host's root.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use lab::{
    Lab,
    gate::GateOptions,
    process::{Process, Run},
    wait,
};
use tempfile::TempDir;

use crate::support::{assert_all_answered, burst, busy_pool, keeps_parking, weather_a_storm};

const BINARY: &str = "usr/bin/dbweir";
const CONFIG: &str = "etc/dbweir/dbweir.toml";
const EXAMPLE: &str = "usr/share/dbweir/dbweir.toml";
const UNIT: &str = "usr/lib/systemd/system/dbweir.service";

fn package(extension: &str) -> Result<PathBuf> {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("package");
    let mut paths = fs::read_dir(&dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths
        .find(|path| path.extension().is_some_and(|it| it == extension))
        .with_context(|| format!("no .{extension} in {}: run `cargo xtask package`", dir.display()))
}

/// The files of the `.deb`, and the config that its postinst makes, outside the checkout.
struct Unpacked(TempDir);

impl Unpacked {
    fn new() -> Result<Self> {
        let root = tempfile::tempdir()?;
        Command::new("dpkg-deb").arg("--extract").arg(package("deb")?).arg(root.path()).run()?;
        Command::new("install").args(["-D", "-m644", EXAMPLE, CONFIG]).current_dir(&root).run()?;
        Ok(Self(root))
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// Those of the unit, as `setpriv` spells them.
    fn capabilities(&self) -> Result<Vec<String>> {
        let unit = fs::read_to_string(self.path(UNIT))?;
        let lists = unit.lines().filter_map(|line| line.strip_prefix("CapabilityBoundingSet="));
        let names = lists.flat_map(str::split_whitespace);
        Ok(names.map(|name| name.trim_start_matches("CAP_").to_lowercase()).collect())
    }

    /// A command line that runs the binary with no other capabilities.
    fn confined(&self) -> Result<Vec<String>> {
        let set = format!("--bounding-set=-all,+{}", self.capabilities()?.join(",+"));
        let binary = self.path(BINARY).display().to_string();
        let words = ["--chdir=/", "setpriv", "--no-new-privs", "--inh-caps=-all", &set, &binary];
        Ok(["env"].into_iter().chain(words).map(String::from).collect())
    }
}

#[test]
fn lintian_finds_no_errors() -> Result<()> {
    let output = Command::new("lintian").arg("--fail-on=error").arg(package("deb")?).output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(())
}

/// dpkg halts an upgrade to ask about each file there that both sides have changed.
#[test]
fn the_deb_owns_nothing_in_etc() -> Result<()> {
    let files = Command::new("dpkg-deb").arg("--contents").arg(package("deb")?).run()?;
    assert!(files.contains(EXAMPLE) && !files.contains("etc/"), "{files}");
    Ok(())
}

#[test]
fn systemd_accepts_the_unit() -> Result<()> {
    let files = Unpacked::new()?;
    let unit = fs::read_to_string(files.path(UNIT))?;
    // Any such setting turns on the cpu controller for every service beside this one.
    assert!(!unit.lines().any(|line| line.starts_with("CPU") || line.starts_with("Delegate")));
    // It checks that the programs and the man page exist, so it is shown the unpacked ones.
    let unit = unit.replace(&format!("=/{BINARY}"), &format!("={}", files.path(BINARY).display()));
    fs::write(files.path(UNIT), unit)?;
    let mut verify = Command::new("systemd-analyze");
    verify.arg("verify").arg(files.path(UNIT)).env("MANPATH", files.path("usr/share/man"));
    let output = verify.output()?;
    // A misspelt setting is only a warning.
    let complains = String::from_utf8_lossy(&output.stderr).contains("dbweir.service");
    assert!(output.status.success() && !complains, "{output:?}");
    Ok(())
}

#[test]
fn the_tarball_has_the_same_files() -> Result<()> {
    let (deb, tarball) = (Unpacked::new()?, tempfile::tempdir()?);
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--strip-components=1", "--file"]).arg(package("gz")?);
    tar.current_dir(&tarball).run()?;
    let mut diff = Command::new("diff");
    diff.args(["--recursive", "--brief"]);
    let output = diff.args([deb.0.path(), tarball.path()]).output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(())
}

#[test]
fn the_rpm_has_the_same_binary_and_needs_no_newer_glibc_than_rhel_9() -> Result<()> {
    let ask = |what| Command::new("rpm").args(["--query", what]).arg(package("rpm")?).run();
    let sum = Command::new("sha256sum").arg(Unpacked::new()?.path(BINARY)).run()?;
    let (files, needs) = (ask("--dump")?, ask("--requires")?);
    assert!(files.lines().any(|it| it.starts_with("/usr/bin/dbweir ") && it.contains(&sum[..64])));
    let minor = |need: &str| need.split_once("(GLIBC_2.")?.1.split([')', '.']).next()?.parse().ok();
    assert!(needs.lines().filter_map(minor).max().is_some_and(|it: u32| it <= 34), "{needs}");
    Ok(())
}

#[test]
fn the_rpm_installs_the_same_files_and_never_loses_an_edited_config() -> Result<()> {
    let (deb, root, path) = (Unpacked::new()?, tempfile::tempdir()?, package("rpm")?);
    let rpm = |words: &[&str]| {
        let mut rpm = Command::new("rpm");
        rpm.arg("--root").arg(root.path()).args(["--dbpath=/db", "--noplugins"]).args(words).run()
    };
    // The scratch root has no libraries, and no shell for the scriptlets.
    let change = |words: &[&str]| rpm(&[words, &["--nodeps", "--noscripts"]].concat());
    change(&["--install", &path.to_string_lossy()])?;
    // The two families keep zsh's completions in different places.
    let mut diff = Command::new("diff");
    diff.args(["--recursive", "--brief", "--exclude=db", "--exclude=zsh"]);
    let output = diff.args([deb.0.path(), root.path()]).output()?;
    assert!(output.status.success(), "{output:?}");

    let ask = |format| rpm(&["--query", "dbweir", "--queryformat", format]);
    // Without `n`, for noreplace, an upgrade that changes the example would drop the gates.
    let flags = ask("[%{FILEFLAGS:fflags} %{FILENAMES}\n]")?;
    assert!(flags.lines().any(|line| line == format!("cn /{CONFIG}")), "{flags}");
    let scriptlets = ask("%{POSTIN}\n%{PREUN}\n%{POSTUN}")?;
    Command::new("sh").args(["-n", "-c", &scriptlets]).run()?;

    let (config, edited) = (root.path().join(CONFIG), "# edited");
    fs::write(&config, edited)?;
    change(&["--upgrade", "--replacepkgs", &path.to_string_lossy()])?;
    assert_eq!(fs::read_to_string(&config)?, edited);
    change(&["--erase", "dbweir"])?;
    let left = Command::new("find").args(["etc", "usr", "-type", "f"]).current_dir(&root).run()?;
    assert_eq!(left.trim(), format!("{CONFIG}.rpmsave"));
    Ok(())
}

#[test]
fn the_man_pages_name_the_keys_and_their_values() -> Result<()> {
    let files = Unpacked::new()?;
    for (page, words) in [
        ("man5/dbweir.toml.5.gz", ["metrics_listen", "tls_cert", "patient"]),
        ("man1/dbweir-set.1.gz", ["observe", "statements", "jump"]),
    ] {
        let text = Command::new("zcat").arg(files.path("usr/share/man").join(page)).run()?;
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    }
    Ok(())
}

#[test]
fn the_config_has_no_gate_until_its_example_is_uncommented() -> Result<()> {
    let (lab, files) = (Lab::start()?, Unpacked::new()?);
    let socket = format!("--control-socket={}", lab.dir().join("control.sock").display());
    let mut run = lab.server.command("env");
    run.args(files.confined()?).args(["run", &socket, "--config"]).arg(files.path(CONFIG));
    let mut daemon = Process::start(&mut run, lab.dir())?;
    let ask =
        |words: &[&str]| lab.client.command(files.path(BINARY)).args(words).arg(&socket).run();
    let mut gates = || {
        let json = wait::until_some("the daemon is ready", || {
            daemon.check_running()?;
            Ok(ask(&["status", "--json"]).ok())
        })?;
        anyhow::Ok(serde_json::from_str::<serde_json::Value>(&json)?["gates"].take())
    };
    assert_eq!(gates()?, serde_json::json!([]));

    // Prose has a space after its `#`, and settings have none.
    let config = fs::read_to_string(files.path(CONFIG))?;
    let settings = config.lines().filter_map(|line| line.strip_prefix('#'));
    let settings = Vec::from_iter(settings.filter(|line| !line.starts_with(' ')));
    fs::write(files.path(CONFIG), settings.join("\n"))?;
    Command::new(files.path(BINARY)).arg("check").arg(files.path(CONFIG)).run()?;

    // The example's classes name cgroups that are not the lab's.
    let gate = settings.into_iter().take_while(|line| *line != "[[gate.class]]");
    fs::write(files.path(CONFIG), Vec::from_iter(gate).join("\n"))?;
    ask(&["reload"])?;
    assert_eq!(gates()?[0]["attached"], true);
    assert_all_answered(&burst(&lab, 8, "SELECT 1".into()).finish()?.total());
    Ok(())
}

#[test]
fn the_binary_weathers_a_storm_with_the_units_capabilities() -> Result<()> {
    let (lab, files) = (Lab::start()?, Unpacked::new()?);
    // The lab appends its own binary and the arguments. The shell leaves the binary out.
    let confined = files.confined()?.join(" ");
    let wrapper = vec!["sh".into(), "-c".into(), format!("exec {confined} \"$@\"")];
    let gate = lab.gate_with(&GateOptions { wrapper, ..GateOptions::default() })?;

    let process = PathBuf::from(format!("/proc/{}", gate.daemon.id()));
    assert_eq!(fs::read_link(process.join("exe"))?, files.path(BINARY).canonicalize()?);
    let status = fs::read_to_string(process.join("status"))?;
    let held = status.lines().find_map(|line| line.strip_prefix("CapPrm:\t"));
    let held = u64::from_str_radix(held.context("no capabilities in the status")?, 16)?;
    assert_eq!(held.count_ones() as usize, files.capabilities()?.len());

    weather_a_storm(&lab, &gate)?;
    gate.command("set")?.arg("limit=2").run()?;
    let _pool = busy_pool(&lab, &gate)?;
    keeps_parking(&gate)
}
