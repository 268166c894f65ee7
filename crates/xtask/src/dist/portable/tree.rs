// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The tree of the portable tarball, from which the RPM and the .deb take their files too.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use testbed::{RdmaCore, root};

use super::{Architecture, Binaries};
use crate::staging::Staging;
use crate::{VERSION, entries, library_name, notices};

/// The folder, within the tree, of the licences and the manual.
pub const DOCS: &str = "share/doc/libefa-rs";

/// The folder that the tarball unpacks to.
pub fn top_folder(architecture: Architecture) -> String {
    format!("libefa-rs-{VERSION}-{architecture}-linux")
}

/// An installation with no absolute path in it.
pub struct Tree {
    /// What its binaries run on.
    pub architecture: Architecture,
    staging: Staging,
}

impl Tree {
    /// Lays out `binaries` with the header and the documentation.
    pub fn new(binaries: &Binaries) -> Result<Self> {
        let staging = Staging::new(&top_folder(binaries.architecture))?;
        let built = |name| binaries.folder().join(name);

        staging.copy(&built("libefa.so"), &format!("lib/{}", library_name()))?;
        staging.link(&library_name(), "lib/libefa.so.1")?;
        staging.link("libefa.so.1", "lib/libefa.so")?;
        staging.write("lib/pkgconfig/libefa.pc", &pkg_config_file()?)?;

        staging.copy_into(&built("efa-doctor"), "bin")?;
        for name in Binaries::LAUNCHERS.into_iter().chain(Binaries::LIBRARIES).chain(["libefa.so"]) {
            staging.copy_into(&built(name), "lib/efa-sim")?;
        }
        for name in Binaries::LAUNCHERS {
            staging.link(&format!("../lib/efa-sim/{name}"), &format!("bin/{name}"))?;
        }

        staging.copy(&root().join("include/infiniband"), "include/infiniband")?;
        for page in entries(&root().join("man"))? {
            let section = page.extension().unwrap_or_default().to_string_lossy();
            staging.copy_into(&page, &format!("share/man/man{section}"))?;
        }
        for name in ["README.md", "CHANGELOG.md", "LICENSE", "LICENSE-BSD-2-Clause", "LICENSE-GPL-2.0", "docs"] {
            staging.copy_into(&root().join(name), DOCS)?;
        }
        // Running an example leaves cache folders beside it.
        for example in entries(&root().join("examples"))?.iter().filter(|path| path.is_file()) {
            staging.copy_into(example, &format!("{DOCS}/examples"))?;
        }
        staging.write(&format!("{DOCS}/{}", notices::FILE_NAME), &notices::text()?)?;
        Ok(Self { architecture: binaries.architecture, staging })
    }

    /// Where one of its files or folders is.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.staging.path(inside)
    }

    /// The file with the licences of the crates in the binaries.
    pub fn notices(&self) -> PathBuf {
        self.path(DOCS).join(notices::FILE_NAME)
    }

    /// Writes the tarball.
    pub fn write_tarball(&self, file: &Path) -> Result<()> {
        self.staging.write_tarball(file)
    }
}

/// The file that CMake installs, but with a prefix that follows the file wherever it is moved.
fn pkg_config_file() -> Result<String> {
    let map = fs::read_to_string(root().join("libefa.map"))?;
    let newest_node = map.lines().rev().find_map(|line| line.strip_prefix("EFA_")?.split(' ').next());
    let interface = format!("{}.{}.0", newest_node.context("libefa.map has no version node")?, RdmaCore::LATEST);
    Ok(fs::read_to_string(root().join("cmake/libefa.pc.in"))?
        .replace("@LIBEFA_PREFIX@", "${pcfiledir}/../..")
        .replace("@LIBEFA_PC_LIBDIR@", "${prefix}/lib")
        .replace("@LIBEFA_PC_INCLUDEDIR@", "${prefix}/include")
        .replace("@PROJECT_VERSION@", VERSION)
        .replace("@LIBEFA_INTERFACE_VERSION@", &interface))
}
