//! Runs every test.

use anyhow::Result;
use clap::Args;
use lab::gate::BINARY_VARIABLE;

use crate::{package, setup, shell};

#[derive(Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let binary = shell::build()?;
    setup::install_services()?;
    setup::install_drivers()?;
    setup::install_checkers()?;
    package::build(&binary)?;
    // Both runs select the same packages, so that they share one build.
    let cargo_test = || {
        let mut command = shell::cargo();
        command.args(["test", "--workspace", "--exclude", "gate-ebpf"]).args(&options.filter);
        command
    };
    shell::run(cargo_test().args(["--lib", "--bins"]))?;

    // Cargo builds as the user, and starts only the finished tests through the runner.
    let runner = shell::root_prefix(BINARY_VARIABLE, binary);
    shell::run(
        cargo_test()
            .args(["--config", &format!("target.'cfg(all())'.runner = {runner:?}")])
            .args(["--test", "*", "--", "--test-threads=1"]),
    )
}
