// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The folder of links through which a job finds our libraries.
//!
//! libibverbs ends a plugin's name with that of its private ABI, which a vendor may choose freely, and a wheel cannot
//! hold links. So they are made on the host. Nothing is left to remove them when the job ends, and later jobs use them
//! again.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Result, bail, ensure};

/// The provider's file, which is beside this program.
pub const PROVIDER: &str = "libefa.so";
/// The file of the library that stands for `libefa.so.1`, and its link.
pub const PRELOAD: &str = "libefa_run.so";
/// The file of the library behind `--require`, and its link.
pub const REQUIRE: &str = "libefa_require.so";
/// What libibverbs completes to the name of a link to the provider, such as `libefa-rs-rdmav65.so`.
pub const PLUGIN: &str = "libefa-rs";

/// Returns a folder with links to the libraries in `home`, and with the plugin's name for each of `abis`.
pub fn make(home: &Path, abis: &[String]) -> Result<PathBuf> {
    let fixed = [(PRELOAD, PRELOAD), ("libefa.so", PRELOAD), (REQUIRE, REQUIRE), ("provider.so", PROVIDER)];
    let mut links = Vec::from(fixed.map(|(name, file)| (name.to_owned(), home.join(file))));
    links.extend(abis.iter().map(|abi| (format!("{PLUGIN}-rdmav{abi}.so"), home.join(PROVIDER))));
    // SAFETY: the call has no preconditions.
    let user = unsafe { libc::geteuid() };
    let name = format!("libefa-run-{user}-{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(home));

    // The cache comes first, because nothing empties it while a job runs. Even a read-only container has /dev/shm.
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let mut failures = Vec::new();
    for parent in cache.into_iter().chain([env::temp_dir(), "/dev/shm".into()]) {
        let folder = parent.join(&name);
        match fill(&folder, &links, user) {
            Ok(()) => return Ok(folder),
            Err(error) => failures.push(format!("{parent:?}: {error}")),
        }
    }
    bail!("cannot make a folder of links; set XDG_CACHE_HOME to a folder of your own ({})", failures.join("; "))
}

/// Other ranks may be doing the same meanwhile.
fn fill(folder: &Path, links: &[(String, PathBuf)], user: u32) -> Result<()> {
    // `LD_PRELOAD` and `RDMAV_DRIVERS` are split at these characters, or expand them.
    let is_special = |byte| b" :;$".contains(byte);
    ensure!(folder.is_absolute(), "the path is relative");
    ensure!(!folder.as_os_str().as_bytes().iter().any(is_special), "the path has a space, `:`, `;` or `$`");
    make_private(folder, user)?;
    for (name, target) in links {
        let link = folder.join(name);
        if !link.is_symlink() {
            unless_it_exists(symlink(target, &link))?;
        }
        ensure!(link.read_link()? == *target, "{link:?} does not lead to {target:?}");
    }
    Ok(())
}

/// Whoever can replace a link can run code in the job. Under `sudo`, `HOME` may be another user's.
fn make_private(folder: &Path, user: u32) -> Result<()> {
    // A new account has no `.cache` yet. A missing home is not ours to make.
    let existing = folder.ancestors().skip(1).take(2).find_map(|parent| parent.metadata().ok());
    let is_safe = |parent: fs::Metadata| {
        parent.mode() & libc::S_ISVTX != 0 || parent.uid() == user && parent.mode() & libc::S_IWOTH == 0
    };
    ensure!(existing.is_some_and(is_safe), "it is missing, or another user may change it");
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    let made = folder.symlink_metadata()?;
    ensure!(made.is_dir() && made.uid() == user && made.mode() & 0o022 == 0, "another user may change {folder:?}");
    Ok(())
}

fn unless_it_exists(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
