// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Which EFA provider a process has loaded, and which one it uses.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use efa_sim_kernel::maps::Mapping;
use serde::{Deserialize, Serialize};

/// A stack of this many frames would show the provider, which is a few calls from the kernel.
const DEEP_STACK: usize = 16;

/// The provider that `--provider` names.
#[derive(Clone, Serialize, Deserialize)]
pub struct Forced {
    /// Its real path, which need not be UTF-8.
    path: OsString,
    inode: u64,
}

impl Forced {
    /// Checks that the file is a shared library.
    pub fn locate(path: &Path) -> Result<Self> {
        ensure!(path.is_file() || !path.exists(), "the provider {} is not a regular file", path.display());
        let mut magic = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(4).read_to_end(&mut magic));
        read.with_context(|| format!("cannot read the provider {}", path.display()))?;
        ensure!(magic == b"\x7fELF", "the provider {} is not a shared library", path.display());
        Ok(Self { path: path.canonicalize()?.into(), inode: path.metadata()?.ino() })
    }

    /// Its real path.
    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }

    /// A hard link, or a container's view, gives the same file another path.
    fn is(&self, mapping: &Mapping) -> bool {
        mapping.path == self.path() || mapping.inode == self.inode
    }

    /// Fails if the process has another provider under one of the system's names, since its
    /// `efadv_*` calls could go to either. A wheel's renamed copy is judged by `check_callers` alone.
    pub fn check_loaded(&self, mappings: &[Mapping]) -> Result<(), String> {
        match mappings.iter().find(|mapping| has_system_name(mapping) && !self.is(mapping)) {
            Some(other) => {
                Err(format!("loaded the provider {}, not only {}", other.path.display(), self.path().display()))
            }
            None => Ok(()),
        }
    }

    /// Fails unless this provider is among the callers that are setting up a context.
    pub fn check_callers(&self, mappings: &[Mapping], addresses: impl Iterator<Item = u64>) -> Result<(), String> {
        let file_at = |address| mappings.iter().find(|mapping| mapping.addresses.contains(&address));
        let callers: Vec<_> = addresses.filter_map(file_at).collect();
        // The walk stops at code that has no unwind tables, as the preloaded library has none when it
        // is built by a Rust before 1.92. Then all that is known is whether this provider is loaded.
        let is_whole = callers.len() >= DEEP_STACK || callers.iter().any(|caller| is_libc(caller));
        if callers.iter().any(|caller| self.is(caller))
            || (!is_whole && mappings.iter().any(|mapping| self.is(mapping)))
        {
            return Ok(());
        }
        // The innermost caller is the preloaded library.
        let is_provider =
            |caller: &&&Mapping| caller.inode != callers[0].inode && !name(caller).starts_with("libibverbs");
        let other =
            callers.iter().find(is_provider).map_or("another file".into(), |caller| caller.path.to_string_lossy());
        Err(format!("opened a device with the provider in {other}, not with {}", self.path().display()))
    }
}

fn name(mapping: &Mapping) -> String {
    mapping.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Every thread starts in libc.
fn is_libc(mapping: &Mapping) -> bool {
    ["libc.so", "libc-2."].iter().any(|start| name(mapping).starts_with(start))
}

fn has_system_name(mapping: &Mapping) -> bool {
    ["libefa.so", "libefa-rdmav"].iter().any(|start| name(mapping).starts_with(start))
}

/// A wheel's copy is called `libefa-HASH.so`. libfabric's plug-in, `libefa-fi.so`, is no provider.
fn is_wheels_copy(mapping: &Mapping) -> bool {
    let name = name(mapping);
    let hash = name.strip_prefix("libefa-").and_then(|rest| rest.split_once(".so")).map(|(hash, _)| hash);
    hash.is_some_and(|hash| hash.len() >= 8 && hash.chars().all(|digit| digit.is_ascii_hexdigit() || digit == '-'))
}

/// The providers among a process's mappings: the forced one, and any file named like one.
pub fn loaded(mappings: &[Mapping], forced: Option<&Forced>) -> Vec<String> {
    let is_provider = |mapping: &&Mapping| {
        has_system_name(mapping) || is_wheels_copy(mapping) || forced.is_some_and(|forced| forced.is(mapping))
    };
    let mut paths: Vec<PathBuf> = mappings.iter().filter(is_provider).map(|mapping| mapping.path.clone()).collect();
    paths.sort();
    paths.dedup();
    paths.iter().map(|path| path.display().to_string()).collect()
}
