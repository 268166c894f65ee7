//! Environments of conda-forge packages.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, iter};

use anyhow::Result;

use crate::{CommandExt, Missing, cache, find_program, process};

/// The prefix of a cached environment that holds `specs`, such as `["rdma-core=65"]`.
///
/// Its files are hard links into conda's own cache: never write to one.
pub fn environment(specs: &[&str]) -> Result<PathBuf> {
    cache::entry(&cache::name_for(specs), |prefix| {
        let wanted = specs.join(" ");
        let tool = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(find_program)
            .ok_or_else(|| Missing(format!("install micromamba, mamba or conda to get {wanted} from conda-forge")))?;
        eprintln!("Getting {wanted} from conda-forge into {}", prefix.display());
        // Two transactions at once can trip over each other in the package cache.
        let _lock = cache::lock("conda")?;
        Command::new(tool)
            .args(["create", "--yes", "--quiet", "--override-channels"])
            .args(["--channel", "conda-forge", "--prefix"])
            .arg(prefix)
            .args(specs)
            .stdout_text()
            .map(drop)
    })
}

/// The cargo of an environment that holds `rust`, in the top folder of the checkout.
pub fn cargo(prefix: &Path) -> Result<Command> {
    let (bin, path) = (prefix.join("bin"), env::var_os("PATH").unwrap_or_default());
    let mut command = process::cargo_at(bin.join("cargo"));
    command
        .env("RUSTC", bin.join("rustc"))
        .env("PATH", env::join_paths(iter::once(bin).chain(env::split_paths(&path)))?)
        .env_remove("LD_LIBRARY_PATH");
    Ok(command)
}
