// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Environments of conda-forge packages. The host needs no conda of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, iter};

use anyhow::Result;

use crate::{CommandExt, cache, debian, find_program, process, progress, root};

/// conda's own library for installing packages, as PyPI has it. It gets micromamba for a host that has no conda.
const RATTLER: &str = "py-rattler==0.30.0";

/// Returns the prefix of a cached environment that holds `specs`, such as `["rdma-core=65"]`.
///
/// Its files are hard links into conda's own cache, so never write to one.
pub fn environment(specs: &[&str]) -> Result<PathBuf> {
    cache::entry(&cache::name_for(specs), |prefix| {
        let mut conda = conda()?;
        // Two transactions at once can trip over each other in the package cache.
        let _lock = cache::lock("conda")?;
        progress(&format!("Getting {} from conda-forge into {}", specs.join(" "), prefix.display()));
        conda
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
            .arg(prefix)
            .args(specs)
            .stdout_text()
            .map(drop)
    })
}

/// The host's own conda tool, or else a micromamba that keeps its packages in our cache.
fn conda() -> Result<Command> {
    if let Some(tool) = ["micromamba", "mamba", "conda"].into_iter().find_map(find_program) {
        return Ok(Command::new(tool));
    }
    let dir = cache::entry("micromamba", get_micromamba)?;
    let mut command = Command::new(dir.join("prefix/bin/micromamba"));
    command.env("MAMBA_ROOT_PREFIX", dir.join("root"));
    Ok(command)
}

fn get_micromamba(dir: &Path) -> Result<()> {
    let (mut python, rattler) = (Command::new("python3"), dir.join("rattler"));
    if Command::new("python3").args(["-c", "import pip"]).stdout_text().is_err() {
        debian::ensure(&["python3", "python3-pip"])?;
        // If the package has only been unpacked, the host's own Python would not look for it.
        python.env("PYTHONPATH", debian::path("/usr/lib/python3/dist-packages"));
    }
    progress(&format!("Getting micromamba from conda-forge into {}", dir.display()));
    python.args(["-m", "pip", "install", "--only-binary=:all:", RATTLER, "--target"]).arg(&rattler).stdout_text()?;
    let script = root().join("crates/testbed/get_micromamba.py");
    Command::new("python3").arg(script).arg(dir).env("PYTHONPATH", rattler).stdout_text().map(drop)
}

/// Returns the cargo of an environment that holds `rust`, set to run in the top folder of the checkout.
pub fn cargo(prefix: &Path) -> Result<Command> {
    let (bin, path) = (prefix.join("bin"), env::var_os("PATH").unwrap_or_default());
    let mut command = process::cargo_at(bin.join("cargo"));
    command
        .env("RUSTC", bin.join("rustc"))
        .env("PATH", env::join_paths(iter::once(bin).chain(env::split_paths(&path)))?)
        .env_remove("LD_LIBRARY_PATH");
    Ok(command)
}
