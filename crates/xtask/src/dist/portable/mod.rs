// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Packages of binaries that run on every distribution where EFA does: a tarball, an RPM, a .deb and a wheel.
//!
//! One build for each architecture goes into all four.

mod binaries;
mod deb;
mod rpm;
mod tree;
mod wheel;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use testbed::CommandExt;

pub use binaries::{Architecture, Binaries, OLDEST_GLIBC, Tools};
pub use rpm::rpmbuild;

use crate::VERSION;
use tree::Tree;

/// The file that lists the checksum of every package, in the format of `sha256sum`.
pub const CHECKSUMS: &str = "SHA256SUMS";

/// The paths of one architecture's packages.
pub struct Packages {
    /// A tree that works wherever it is unpacked.
    pub tarball: PathBuf,
    /// For Amazon Linux, RHEL and its rebuilds.
    pub rpm: PathBuf,
    /// For Debian and Ubuntu.
    pub deb: PathBuf,
    /// For pip.
    pub wheel: PathBuf,
}

impl Packages {
    /// Where the packages for `architecture` are, or will be, in `folder`.
    pub fn at(folder: &Path, architecture: Architecture) -> Self {
        Self {
            tarball: folder.join(format!("{}.tar.gz", tree::top_folder(architecture))),
            rpm: folder.join(format!("libefa-rs-{VERSION}-1.{architecture}.rpm")),
            deb: folder.join(format!("libefa-rs_{}_{}.deb", deb::version(), architecture.debian_name())),
            wheel: folder.join(format!("libefa_rs-{VERSION}-py3-none-{}.whl", wheel::platform(architecture))),
        }
    }

    /// Packs `binaries` into the folder `out`.
    pub fn make(binaries: &Binaries, out: &Path) -> Result<Self> {
        let packages = Self::at(out, binaries.architecture);
        let tree = Tree::new(binaries)?;
        tree.write_tarball(&packages.tarball)?;
        rpm::write(&packages.tarball, binaries.architecture, &packages.rpm)?;
        deb::write(&tree, &packages.deb)?;
        wheel::write(binaries, &tree.notices(), &packages.wheel)?;
        Ok(packages)
    }

    /// All four paths.
    pub fn into_files(self) -> [PathBuf; 4] {
        [self.tarball, self.rpm, self.deb, self.wheel]
    }
}

/// Writes the checksums of `files`, which are in `folder`, and returns the list's path.
pub fn write_checksums(folder: &Path, files: &[PathBuf]) -> Result<PathBuf> {
    let names = files.iter().filter_map(|file| file.file_name());
    let list = folder.join(CHECKSUMS);
    fs::write(&list, Command::new("sha256sum").args(names).current_dir(folder).stdout_text()?)?;
    Ok(list)
}
