// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Programs and libraries from Debian's packages, with or without root.
//!
//! Root in CI installs them. For anyone else they are unpacked into a private root in the cache, whose programs are
//! at the end of the `PATH`. So start a program by its bare name, and find any other file with [`path`].

mod archive;
mod private;
mod relocate;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::{CommandExt, Missing, cache, find_program, in_ci, progress};

pub use archive::Archive;
pub(crate) use private::root as private_root;
pub(crate) use relocate::library_dir as private_library_dir;

/// The lock that is held while packages are installed on the host.
const INSTALLING: &str = "apt";

/// Makes sure that the files of `packages` can be used. On a host without apt this is a [`Missing`] error.
pub fn ensure(packages: &[&str]) -> Result<()> {
    let absent: Vec<&str> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    provide(&absent).map(drop)
}

/// Makes sure that `program` is on the `PATH`, from `package` if need be.
pub fn ensure_program(program: &str, package: &str) -> Result<()> {
    match find_program(program) {
        Some(_) => await_installation(&[package]),
        None => ensure(&[package]),
    }
}

/// Waits for another test that may be installing `packages`. Their files appear before those that they depend on, so
/// finding some of them is not enough.
pub(crate) fn await_installation(packages: &[&str]) -> Result<()> {
    if cache::is_locked(INSTALLING)? && !packages.iter().all(|package| is_installed(package)) {
        cache::lock(INSTALLING)?;
    }
    Ok(())
}

/// Returns where a file or folder of an ensured package is, given its absolute path on a system that installed it.
pub fn path(installed: impl AsRef<Path>) -> PathBuf {
    let private = private::root().map(|root| relocate::inside(&root, installed.as_ref()));
    private.ok().filter(|path| path.exists()).unwrap_or_else(|| installed.as_ref().to_owned())
}

/// Installs or unpacks all of `packages`, and returns the one root folder under which they are.
pub(crate) fn provide(packages: &[&str]) -> Result<PathBuf> {
    let names = packages.join(" ");
    if packages.is_empty() {
        return Ok("/".into());
    }
    if find_program("apt-get").is_none() {
        bail!(Missing(format!("install your distribution's equivalent of Debian's {names}")));
    }
    if !(in_ci() && rustix::process::geteuid().is_root()) {
        return private::add(packages).with_context(|| format!("cannot get {names}"));
    }
    let _lock = cache::lock(INSTALLING)?;
    progress(&format!("Installing {names}"));
    let install = || apt_get().args(["install", "--yes", "--no-install-recommends"]).args(packages).stdout_text();
    // Updating takes longer than most installations, so it waits until the lists prove to be old.
    install().or_else(|_| {
        archive::update(apt_get());
        install()
    })?;
    Ok("/".into())
}

fn apt_get() -> Command {
    let mut command = Command::new("apt-get");
    command.env("DEBIAN_FRONTEND", "noninteractive").args(["-o", "DPkg::Lock::Timeout=300"]);
    command
}

fn is_installed(package: &str) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}\n", package])
        .stdout_text()
        .is_ok_and(|states| states.lines().any(|state| state == "installed"))
}
