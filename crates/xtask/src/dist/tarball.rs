// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The source tarball: the tracked files, and the crates that they need to build offline.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use testbed::{CommandExt, cargo, root};

use crate::staging::Staging;
use crate::{VERSION, entries, notices};

const USE_VENDOR: &str = r#"
[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
"#;

/// The folder that the tarball unpacks to.
pub fn top_folder() -> String {
    format!("libefa-rs-{VERSION}")
}

/// Writes the tarball into `out`. The same sources give the same bytes.
pub fn make(out: &Path) -> Result<PathBuf> {
    let staging = Staging::new(&top_folder())?;
    let tracked = Command::new("git").args(["ls-files", "-z"]).current_dir(root()).stdout_text();
    for name in tracked.context("the source tarball is made from a git checkout")?.split_terminator('\0') {
        staging.copy(&root().join(name), name)?;
    }
    vendor(&staging)?;
    let tarball = out.join(format!("{}.tar.gz", top_folder()));
    staging.write_tarball(&tarball)?;
    Ok(tarball)
}

fn vendor(staging: &Staging) -> Result<()> {
    let vendor = staging.path("vendor");
    cargo().args(["vendor", "--locked", "--versioned-dirs", "--respect-source-config"]).arg(&vendor).stdout_text()?;

    let used = notices::crates(&["--workspace", "--edges=normal,build,dev"])?;
    for dir in entries(&vendor)? {
        if !used.contains(&*dir.file_name().unwrap_or_default().to_string_lossy()) {
            hollow_out(&dir)?;
        }
    }
    fs::write(vendor.join(notices::FILE_NAME), notices::text()?)?;

    let config = staging.path(".cargo/config.toml");
    Ok(fs::write(&config, fs::read_to_string(&config)? + USE_VENDOR)?)
}

/// Cargo wants the manifest of every crate in the lock file, even those for other systems. Their
/// code would be most of the tarball, and includes prebuilt binaries.
fn hollow_out(dir: &Path) -> Result<()> {
    let manifest = fs::read(dir.join("Cargo.toml"))?;
    let checksums = fs::read_to_string(dir.join(".cargo-checksum.json"))?;
    let package =
        checksums.rsplit_once(r#""package":""#).and_then(|(_, rest)| rest.split('"').next()).unwrap_or_default();
    ensure!(package.len() == 64, "no checksum in {}", dir.display());

    fs::remove_dir_all(dir)?;
    fs::create_dir_all(dir.join("src"))?;
    fs::write(dir.join("src/lib.rs"), "")?;
    fs::write(dir.join("Cargo.toml"), manifest)?;
    let checksums = format!(r#"{{"files":{{}},"package":"{package}"}}"#);
    Ok(fs::write(dir.join(".cargo-checksum.json"), checksums)?)
}
