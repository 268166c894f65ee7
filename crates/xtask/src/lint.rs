// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Checks of the source text.

use std::process::Command;

use anyhow::{Result, ensure};
use testbed::{CommandExt, cargo, debian, root};

use crate::{oldest_rust, sources};

/// Returns the user's cargo if it has `subcommand`, which a minimal Rust lacks, and otherwise conda-forge's.
fn cargo_with(subcommand: &str) -> Result<Command> {
    if cargo().args([subcommand, "--version"]).stdout_text().is_ok() {
        return Ok(cargo());
    }
    oldest_rust::cargo()
}

/// Checks the formatting of every package.
pub fn rustfmt() -> Result<()> {
    cargo_with("fmt")?.args(["fmt", "--all", "--check"]).run()
}

/// Checks what users build. In the whole workspace, test tools would add features to its crates.
pub fn check() -> Result<()> {
    cargo().args(["check", "--locked"]).run()
}

/// Runs clippy on all targets, with warnings denied.
pub fn clippy() -> Result<()> {
    clippy_with(|| cargo_with("clippy"))
}

/// The same, with the toolchain whose command `cargo` returns.
pub fn clippy_with(cargo: impl Fn() -> Result<Command>) -> Result<()> {
    // The provider is alone, since another member may turn on `std` in a crate that it uses.
    let selections: [&[&str]; 2] = [&["--package=libefa"], &["--workspace", "--exclude=libefa"]];
    selections.into_iter().try_for_each(|packages| {
        cargo()?.args(["clippy", "--locked", "--all-targets"]).args(packages).args(["--", "-D", "warnings"]).run()
    })
}

/// Lints all Python, and checks the types of the wheel's. `pyproject.toml` has the settings.
pub fn python() -> Result<()> {
    // mypy needs the types of what the source imports.
    let tools = testbed::python::environment(&["ruff==0.17.8", "mypy==2.5.0", "pytest==9.2.0", "hatchling==1.27.0"])?;
    let commands: [(_, &[_]); 3] = [("ruff", &["check"]), ("ruff", &["format", "--check"]), ("mypy", &[])];
    commands.into_iter().try_for_each(|(tool, arguments)| {
        Command::new(tools.join("bin").join(tool)).args(arguments).current_dir(root()).run()
    })
}

/// Runs shellcheck on every shell script in the checkout.
pub fn shellcheck() -> Result<()> {
    debian::ensure_program("shellcheck", "shellcheck")?;
    let files = sources::read(root())?.into_iter();
    let scripts: Vec<_> = files.filter(sources::File::is_shell_script).map(|file| file.path).collect();
    ensure!(!scripts.is_empty(), "found no shell script, not even .ci/run");
    Command::new("shellcheck").args(scripts).run()
}
