//! Debian packages.

mod archive;

use std::fs;
use std::process::Command;

use anyhow::{Result, bail};

use crate::{CommandExt, Missing, cache, find_program, in_ci};

pub use archive::Archive;

/// Makes sure that `packages` are installed. Only root in CI installs them; anyone else gets a
/// [`Missing`] error with the command to run.
pub fn ensure(packages: &[&str]) -> Result<()> {
    let _lock = cache::lock("apt")?;
    let absent: Vec<&str> = packages.iter().copied().filter(|p| !is_installed(p)).collect();
    if absent.is_empty() {
        return Ok(());
    }
    let names = absent.join(" ");
    if !(in_ci() && rustix::process::geteuid().is_root() && find_program("apt-get").is_some()) {
        bail!(Missing(format!("run `sudo apt-get install {names}`, or install your distribution's equivalent")));
    }
    eprintln!("Installing {names}");
    update(apt_get());
    apt_get().args(["install", "--yes", "--no-install-recommends"]).args(absent).stdout_text().map(drop)
}

/// Makes sure that `program` is on the `PATH`, from `package` if need be.
pub fn ensure_program(program: &str, package: &str) -> Result<()> {
    match find_program(program) {
        Some(_) => Ok(()),
        None => ensure(&[package]),
    }
}

/// A source that fails need not concern our packages. If it does, installing them says so.
fn update(mut apt_get: Command) {
    if let Err(error) = apt_get.arg("update").stdout_text() {
        eprintln!("{error:#}");
    }
}

/// The host's distribution and release, such as `debian13`. What is cached for one does not serve another.
fn host_release() -> String {
    let text = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let value = |key| text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default().trim_matches('"');
    format!("{}{}", value("ID="), value("VERSION_ID="))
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
