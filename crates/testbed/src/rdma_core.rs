// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Installations of rdma-core.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{conda, debian, or_skip};

const PREFIX_VARIABLE: &str = "RDMA_CORE_PREFIX";

/// One release of libibverbs, with its headers, example programs and stock provider.
#[derive(Clone, Debug)]
pub struct RdmaCore {
    /// The release number, such as 65.
    pub release: u32,
    /// The folder above `bin` and `include`.
    pub prefix: PathBuf,
    /// The folder of `libibverbs.so.1`.
    pub lib_dir: PathBuf,
    /// The root of its file system, if it is for aarch64 and runs under qemu-user.
    pub(crate) sysroot: Option<PathBuf>,
}

impl RdmaCore {
    /// The release whose provider ours replaces.
    pub const LATEST: u32 = 65;

    /// Gets release 65, from `$RDMA_CORE_PREFIX` or else from conda-forge.
    pub fn latest() -> Result<Self> {
        let Some(prefix) = env::var_os(PREFIX_VARIABLE).filter(|value| !value.is_empty()) else {
            return Self::conda(Self::LATEST)
                .with_context(|| format!("no rdma-core {} ({PREFIX_VARIABLE} can name one)", Self::LATEST));
        };
        let found = Self::at(Path::new(&prefix)).context(PREFIX_VARIABLE)?;
        ensure!(
            found.release == Self::LATEST,
            "{PREFIX_VARIABLE} holds rdma-core {}, not {}",
            found.release,
            Self::LATEST
        );
        Ok(found)
    }

    /// Gets release 65. If that cannot be had, this reports a skip and gets the distribution's release.
    pub fn latest_or_system() -> Result<Self> {
        or_skip("rdma-core 65 for the system's libibverbs", Self::latest())?.map_or_else(Self::system, Ok)
    }

    /// Gets the distribution's release, and one release for each later layout of libibverbs' private structs. Each
    /// that cannot be had is reported as a skip.
    pub fn all() -> Result<Vec<Self>> {
        let mut all = Vec::from_iter(or_skip("the system's libibverbs", Self::system())?);
        for release in [56, 57, 59, 63, 64] {
            all.extend(or_skip(&format!("rdma-core {release}"), Self::conda(release))?);
        }
        all.extend(or_skip("rdma-core 65", Self::latest())?);
        Ok(all)
    }

    /// Gets conda-forge's build of `release`.
    pub fn conda(release: u32) -> Result<Self> {
        Self::at(&conda::environment(&[&format!("rdma-core={release}")])?)
    }

    /// Gets the distribution's own release, which is 44 on Debian 12, and 56 on Debian 13.
    pub fn system() -> Result<Self> {
        const PACKAGES: [&str; 4] = ["libibverbs1", "libibverbs-dev", "ibverbs-providers", "ibverbs-utils"];
        let complete = |found: &Self| {
            found.program("ibv_devinfo").exists()
                && found.prefix.join("include/infiniband/verbs.h").exists()
                && found.stock_provider().is_ok()
        };
        if let Some(found) = Self::at(Path::new("/usr")).ok().filter(complete) {
            return debian::await_installation(&PACKAGES).map(|()| found);
        }
        let root = debian::provide(&PACKAGES)?;
        Self::at(&root.join("usr"))
    }

    /// Describes the installation under `prefix`.
    pub fn at(prefix: &Path) -> Result<Self> {
        Self::find(prefix, env::consts::ARCH)
    }

    pub(crate) fn emulated(sysroot: &Path) -> Result<Self> {
        let found = Self::find(&sysroot.join("usr"), "aarch64")?;
        Ok(Self { sysroot: Some(sysroot.to_owned()), ..found })
    }

    fn find(prefix: &Path, architecture: &str) -> Result<Self> {
        let prefix = std::path::absolute(prefix)?;
        let multiarch = format!("lib/{architecture}-linux-gnu");
        let (lib_dir, library) = [multiarch.as_str(), "lib64", "lib"]
            .into_iter()
            .map(|dir| prefix.join(dir))
            .find_map(|dir| Some((dir.clone(), dir.join("libibverbs.so.1").canonicalize().ok()?)))
            .with_context(|| format!("no libibverbs.so.1 under {}", prefix.display()))?;
        // The file is named libibverbs.so.1.<interface>.<release>.<point release>.
        let release = library
            .file_name()
            .and_then(|name| name.to_str()?.split('.').nth(4)?.parse().ok())
            .with_context(|| format!("no release number in the name {}", library.display()))?;
        Ok(Self { release, prefix, lib_dir, sysroot: None })
    }

    /// Returns the path of one of its programs, such as `ibv_devinfo`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.prefix.join("bin").join(name)
    }

    /// Returns the path of its C provider, with links resolved.
    pub fn stock_provider(&self) -> Result<PathBuf> {
        let link = self.lib_dir.join("libefa.so.1");
        link.canonicalize().with_context(|| format!("no {}", link.display()))
    }
}
