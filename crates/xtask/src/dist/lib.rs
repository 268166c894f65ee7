// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Makes the source tarball, the Debian packages and the portable packages. The tests install them as users would.

pub mod debs;
mod notices;
pub mod portable;
mod scratch_root;
mod staging;
pub mod tarball;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use scratch_root::ScratchRoot;

/// The project's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The ABI numbers of the supported releases of libibverbs.
pub const ABIS: [u32; 5] = [34, 57, 59, 64, 65];

/// The name of the installed library's file.
pub fn library_name() -> String {
    format!("libefa.so.1.999.{VERSION}")
}

/// What a folder holds, in order.
pub fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// The EFA providers that were loaded, according to the output of `LD_DEBUG=files`.
pub fn loaded_providers(loader_log: &str) -> BTreeSet<&str> {
    loader_log
        .lines()
        .filter_map(|line| Some(line.split_once("calling init: ")?.1))
        .filter(|path| path.contains("/libefa.so") || path.contains("/libefa-rdmav"))
        .collect()
}
