// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Checks of the source text.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use testbed::{CommandExt, artefacts, cargo, conda, debian, root};
use walkdir::WalkDir;

use crate::oldest_rust;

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

/// Runs clippy on all targets, with warnings denied.
pub fn clippy() -> Result<()> {
    clippy_with(|| cargo_with("clippy"))
}

/// Runs the clippy that a user of Debian 12 gets, whose lints differ. It also shows that every crate compiles there.
pub fn oldest_clippy() -> Result<()> {
    clippy_with(oldest_rust::cargo)
}

fn clippy_with(cargo: impl Fn() -> Result<Command>) -> Result<()> {
    const MUST_ABORT: [&str; 3] = ["libefa", "libefa-run-*", "efa-sim-audit"];
    let clippy = |arguments: &[String]| {
        cargo()?.args(["clippy", "--locked", "--all-targets"]).args(arguments).args(["--", "-D", "warnings"]).run()
    };
    // Tests always unwind. Where the other targets can too, which takes `std`, each dependency is checked only once.
    let unwinding = ["--workspace", "--config=profile.dev.panic='unwind'"].map(String::from);
    clippy(&[&unwinding[..], &MUST_ABORT.map(|name| format!("--exclude={name}"))].concat())?;
    clippy(&MUST_ABORT.map(|name| format!("--package={name}")))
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
    let has_shell_line = |text: &str| {
        let interpreter = text.strip_prefix("#!").and_then(|rest| rest.lines().next()).unwrap_or_default();
        interpreter.split(['/', ' ']).any(|word| word == "sh" || word == "bash")
    };
    let mut scripts = text_files()?;
    scripts.retain(|(path, text)| has_extension(path, "sh") || has_shell_line(text));
    ensure!(!scripts.is_empty(), "found no shell script, not even .ci/run");
    Command::new("shellcheck").args(scripts.iter().map(|(path, _)| path)).run()
}

/// Checks the GitHub workflows.
pub fn actionlint() -> Result<()> {
    let workflows = testbed::files_in(&root().join(".github/workflows"), "yml")?;
    Command::new(conda::environment(&["actionlint=1.7"])?.join("bin/actionlint")).args(workflows).run()
}

/// Checks that `efa-sim` shares no code with the provider, since a shared mistake would pass every test, and that plain
/// `cargo test` leaves out nothing but the test tools.
pub fn crates() -> Result<()> {
    let sim = root().join("crates/efa-sim");
    for (path, text) in text_files()?.iter().filter(|(path, _)| has_extension(path, "rs") && path.starts_with(&sim)) {
        ensure!(!text.contains("#[path") && !text.contains("include!("), "{} borrows a source file", path.display());
    }
    let metadata = cargo().args(["metadata", "--locked", "--no-deps", "--format-version=1"]).stdout_text()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let list = |value: &serde_json::Value| value.as_array().cloned().unwrap_or_default();
    let is_outside_sim =
        |path: &serde_json::Value| path.as_str().is_some_and(|path| !Path::new(path).starts_with(&sim));
    let mut left_out = Vec::new();
    for package in list(&metadata["packages"]) {
        let name = package["name"].as_str().unwrap_or_default();
        let borrows = list(&package["dependencies"]).iter().any(|dependency| is_outside_sim(&dependency["path"]));
        ensure!(is_outside_sim(&package["manifest_path"]) || !borrows, "{name} depends on a crate outside efa-sim");
        if !list(&metadata["workspace_default_members"]).contains(&package["id"]) {
            left_out.push(name.to_owned());
        }
    }
    left_out.sort();
    ensure!(left_out == ["testbed", "tests", "xtask"], "default-members leaves out {left_out:?}");
    Ok(())
}

/// A template, such as `stock.cmake.in`, counts as what is made from it.
fn has_extension(path: &Path, extension: &str) -> bool {
    path.to_string_lossy().trim_end_matches(".in").ends_with(&format!(".{extension}"))
}

/// Reads the checkout's text files, except for what was built or vendored. A tarball has no git to list them.
fn text_files() -> Result<Vec<(PathBuf, String)>> {
    let is_generated = |path: &Path| {
        path == artefacts::target_dir()
            || ["target", ".git", "vendor"].iter().any(|name| path == root().join(name))
            || ["CMakeCache.txt", "CACHEDIR.TAG", "pyvenv.cfg"].iter().any(|mark| path.join(mark).exists())
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(root()).min_depth(1).into_iter().filter_entry(|entry| !is_generated(entry.path())) {
        let entry = entry?;
        if entry.file_type().is_file() {
            files.extend(String::from_utf8(fs::read(entry.path())?).map(|text| (entry.into_path(), text)));
        }
    }
    Ok(files)
}
