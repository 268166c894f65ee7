// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The folder for downloads. It is outside the checkout, so that all checkouts share it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, flock};
use tempfile::TempDir;

/// Returns the cache, creating it if need be. It is `$LIBEFA_CACHE`, or `libefa-rs` in the user's cache folder.
pub fn dir() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|v| !v.is_empty()).map(PathBuf::from);
    let dir = variable("LIBEFA_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("libefa-rs")))
        .or_else(|| Some(variable("HOME")?.join(".cache/libefa-rs")))
        .context("no cache folder: set HOME or LIBEFA_CACHE")?;
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(std::path::absolute(dir)?)
}

/// Makes a temporary folder in the cache, from which files can be renamed into an entry.
pub fn scratch_dir() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("scratch-").tempdir_in(dir()?)?)
}

/// Makes the name of an entry from the words that describe its contents, such as a list of packages.
pub fn name_for(words: &[&str]) -> String {
    // conda and Python write their prefix into `#!` lines, which must stay short.
    const LONGEST: usize = 64;
    let name = words.join("+").replace(|c: char| !c.is_ascii_alphanumeric() && !"+._".contains(c), "-");
    // `x<1` and `x>1` have the same readable name.
    if name.len() <= LONGEST && !words.concat().contains(['<', '>', '!', '~']) {
        return name;
    }
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(words);
    format!("{name:.width$}-{hash:016x}", width = LONGEST - 17)
}

/// Excludes other threads and processes that lock `name`, until the file is dropped.
pub fn lock(name: &str) -> Result<fs::File> {
    let file = lock_file(name)?;
    flock(&file, FlockOperation::LockExclusive)?;
    Ok(file)
}

/// Tells whether somebody holds the [`lock`] on `name`, without waiting for it.
pub(crate) fn is_locked(name: &str) -> Result<bool> {
    Ok(flock(lock_file(name)?, FlockOperation::NonBlockingLockShared).is_err())
}

fn lock_file(name: &str) -> Result<fs::File> {
    let path = dir()?.join(format!("{name}.lock"));
    fs::File::create(&path).with_context(|| format!("cannot create {}", path.display()))
}

/// Returns the cached folder `name`. If no earlier call finished it, `fill` is called to create it.
pub fn entry(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let path = dir()?.join(name);
    let stamp = path.join(".complete");
    let _lock = lock(name)?;
    if !stamp.exists() {
        if path.exists() {
            fs::remove_dir_all(&path)?;
        }
        fill(&path)?;
        fs::write(stamp, "")?;
    }
    Ok(path)
}
