// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Which EFA provider a process has loaded.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use efa_sim_kernel::{Process, maps};

/// Checks the argument of `--provider`, and gives its real path.
pub fn locate(path: &Path) -> Result<PathBuf> {
    let mut magic = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(4).read_to_end(&mut magic));
    read.with_context(|| format!("cannot read the provider {}", path.display()))?;
    ensure!(magic == b"\x7fELF", "the provider {} is not a shared library", path.display());
    Ok(path.canonicalize()?)
}

pub fn is_same_file(left: &Path, right: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|status| (status.dev(), status.ino()));
    left == right || identity(left).is_some_and(|left| Some(left) == identity(right))
}

/// The providers mapped in a process: the forced one, and any file named like one.
pub fn mapped(process: &Process, forced: Option<&Path>) -> Vec<PathBuf> {
    let mappings = process.maps().and_then(|maps| maps::files(&maps)).unwrap_or_default();
    let mut files: Vec<_> = mappings.into_iter().map(|mapping| mapping.path).collect();
    files.sort();
    files.dedup();
    files.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("libefa.so")
            || name.starts_with("libefa-")
            || forced.is_some_and(|forced| is_same_file(path, forced))
    });
    files
}
