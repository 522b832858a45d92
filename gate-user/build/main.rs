//! Compiles `gate-ebpf` for the BPF target, with the same stable compiler.

mod frames;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

fn var(name: &str) -> Result<String> {
    env::var(name).with_context(|| format!("{name} is not set"))
}

/// The folder that `cargo xtask setup` fills for this version of the compiler.
fn tools() -> Result<PathBuf> {
    let output = Command::new(var("RUSTC")?).arg("-V").output().context("cannot run rustc")?;
    let text = String::from_utf8(output.stdout)?;
    let version = text.split(' ').nth(1).context("rustc did not print its version")?;
    let root =
        var("DBWEIR_BPF_TOOLS").or_else(|_| var("HOME").map(|home| home + "/.cache/bpf-tools"))?;
    Ok(PathBuf::from(root).join(version))
}

fn build() -> Result<()> {
    for path in ["../gate-ebpf", "../gate-common", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={path}");
    }
    println!("cargo::rerun-if-env-changed=DBWEIR_BPF_TOOLS");

    let (out, tools) = (PathBuf::from(var("OUT_DIR")?), tools()?);
    let linker = tools.join("bin/bpf-linker");
    ensure!(linker.exists(), "{} is missing: run `cargo xtask setup`", linker.display());
    // Beside `debug` and `release`, so that they and clippy share one build of `core`.
    let target = out.ancestors().nth(4).context("OUT_DIR is too shallow")?.join("ebpf");
    let flags = [
        &format!("--cfg=bpf_target_arch=\"{}\"", var("CARGO_CFG_TARGET_ARCH")?),
        &format!("-Clinker={}", linker.display()),
        // Compare-and-swap needs version 3 of the instruction set.
        "-Ctarget-cpu=v3",
        "-Clink-arg=--btf",
        "-Clink-arg=--emit=llvm-ir",
        // A BPF call cannot return a struct or take more than five arguments: inline everything.
        "-Clink-arg=--llvm-args=--inline-threshold=100000",
    ];

    let mut cargo = Command::new(var("CARGO")?);
    cargo
        .args(["rustc", "--manifest-path=../gate-ebpf/Cargo.toml", "--locked", "--profile=ebpf"])
        .args(["--crate-type=cdylib", "--target=bpfel-unknown-none", "-Zbuild-std=core"])
        .arg("--target-dir")
        .arg(&target)
        .env("RUSTC_BOOTSTRAP", "1")
        // What the verifier is shown must not depend on the caller's settings.
        .env("CARGO_INCREMENTAL", "0")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        // Set by `cargo clippy`, which checks the crate for the host already.
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    // Without this folder, the source of `core` is rustup's.
    let source = tools.join("src/lib/rustlib/src/rust/library");
    if source.exists() {
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
    }
    let status = cargo.status().context("cannot run cargo")?;
    ensure!(status.success(), "the eBPF build failed; `cargo xtask setup` installs what it needs");
    let ir = fs::read_to_string(target.join("bpfel-unknown-none/ebpf/libgate_ebpf.so"))?;
    let mut object = link(&ir, &linker, &out)?;
    frames::trim(&mut object)?;
    Ok(fs::write(out.join("gate.bpf.o"), object)?)
}

/// Makes the object, with zero wherever the compiler meant to leave a value unset, as it does an
/// enum's absent payload. It may copy such a value, which the verifier refuses.
fn link(ir: &str, linker: &Path, out: &Path) -> Result<Vec<u8>> {
    let (source, object) = (out.join("gate.ll"), out.join("gate.o"));
    let zero = "[ zeroinitializer, %";
    let defined = ir.replace("[ undef, %", zero).replace("[ poison, %", zero);
    // A call takes 32 bytes of the stack, which ingress has not to spare.
    fs::write(&source, defined.replace("@llvm.memset.p0", "@llvm.memset.inline.p0"))?;
    let names = ir.lines().filter(|line| line.contains(" section \"") || line.starts_with('@'));
    let names = names.filter_map(|line| line.split_once('@')?.1.split([' ', '(']).next());
    let status = Command::new(linker)
        .args(["--cpu=v3", "--btf", "--export", &Vec::from_iter(names).join(","), "-o"])
        .args([&object, &source])
        .status()?;
    ensure!(status.success(), "bpf-linker failed on {}", source.display());
    Ok(fs::read(object)?)
}

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error:#}");
        std::process::exit(1);
    }
}
