// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The RPM, which `rpm/libefa-rs.spec` makes of the portable tarball.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use testbed::{CommandExt, conda, root};

use super::Architecture;
use crate::VERSION;
use crate::staging::{Staging, commit_time};

/// An `rpmbuild` that works under `top` and writes its packages there.
///
/// It is conda-forge's, so that no host needs one and all get the same format, which RHEL 8 still reads.
pub fn rpmbuild(top: &Path) -> Result<Command> {
    let prefix = conda::environment(&["rpm-tools=4.17"])?;
    let mut command = Command::new(prefix.join("bin/rpmbuild"));
    for folder in ["_topdir", "_sourcedir", "_rpmdir", "_tmppath", "_dbpath"] {
        command.arg(format!("--define={folder} {}", top.display()));
    }
    command
        .args(["-bb", "--define=_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm"])
        .args(["--define=_buildhost localhost", "--define=use_source_date_epoch_as_buildtime 1"])
        .env("SOURCE_DATE_EPOCH", commit_time()?)
        .arg("--define=clamp_mtime_to_source_date_epoch 1")
        // The user's ~/.rpmmacros must not change the package.
        .env("HOME", top)
        .env_remove("LD_LIBRARY_PATH");
    Ok(command)
}

/// Writes the package.
pub fn write(tarball: &Path, architecture: Architecture, file: &Path) -> Result<()> {
    let top = Staging::new(".")?;
    for source in [tarball, &root().join("rpm/switch"), &root().join("scripts/rdma-core.sh")] {
        top.copy_into(source, ".")?;
    }
    rpmbuild(&top.path(".").canonicalize()?)?
        .arg(format!("--target={architecture}-linux"))
        .arg(format!("--define=libefa_version {VERSION}"))
        .arg(root().join("rpm/libefa-rs.spec"))
        .stdout_text()?;
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    fs::copy(top.path(&name), file).with_context(|| format!("rpmbuild made no {name}"))?;
    Ok(())
}
