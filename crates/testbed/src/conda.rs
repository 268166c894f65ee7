// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Environments of conda-forge packages. The host needs no conda of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use anyhow::{Result, bail, ensure};

use crate::{CommandExt, Missing, cache, debian, find_program, process, progress};

/// conda-forge's package of micromamba, for a host without one.
const MICROMAMBA: &str = "micromamba-2.9.0-0";
/// For each architecture, conda's name for it and the SHA-256 of that package.
const MICROMAMBA_BUILDS: [(&str, &str, &str); 2] = [
    ("x86_64", "linux-64", "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd"),
    ("aarch64", "linux-aarch64", "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f"),
];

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
    let dir = cache::entry(MICROMAMBA, fetch_micromamba)?;
    let mut command = Command::new(dir.join("bin/micromamba"));
    command.env("MAMBA_ROOT_PREFIX", dir.join("root"));
    Ok(command)
}

fn fetch_micromamba(dir: &Path) -> Result<()> {
    let Some((_, platform, checksum)) = MICROMAMBA_BUILDS.iter().find(|build| build.0 == env::consts::ARCH) else {
        bail!(Missing("install micromamba, mamba or conda".into()));
    };
    debian::ensure_program("curl", "curl")?;
    debian::ensure_program("bzip2", "bzip2")?;
    // This is conda's own variable for a mirror.
    let server = env::var("CONDA_CHANNEL_ALIAS").unwrap_or_else(|_| "https://mirror.example.org".into());
    let url = format!("{}/conda-forge/{platform}/{MICROMAMBA}.tar.bz2", server.trim_end_matches('/'));
    progress(&format!("Getting {url}"));

    fs::create_dir_all(dir)?;
    let package = tempfile::NamedTempFile::new_in(dir)?;
    Command::new("curl")
        .args(["--fail", "--silent", "--show-error", "--location", "--retry", "3", &url, "--output"])
        .arg(package.path())
        .stdout_text()?;
    let found = Command::new("sha256sum").stdin(package.reopen()?).stdout_text()?;
    ensure!(found.starts_with(checksum), "{url} does not have the SHA-256 {checksum}");
    Command::new("tar").arg("-xjf").arg(package.path()).arg("bin/micromamba").current_dir(dir).run()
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
