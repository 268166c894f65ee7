// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Copies of conda-forge's rdma-core that stand for other builds of it: a vendor's, a future release, or the one
//! that a Python wheel bundles.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{CommandExt, RdmaCore, cache, python, root};

const LIEF: &str = "lief==1.0.0";

/// The name of the private ABI that AWS's EFA installer 1.50 is reported to have.
pub const VENDORS_ABI: &str = "64amzn0";

impl RdmaCore {
    /// A cached copy whose private ABI is called `abi`, such as `64amzn0` or `66`, with its stock provider to match.
    ///
    /// It has no provider but EFA's. Its libibverbs looks for that in the `libibverbs` folder beside itself, so
    /// [`Self::copy_to`] can make an installation of one's own.
    pub fn with_abi(&self, abi: &str) -> Result<Self> {
        let name = cache::name_for(&["rdma-core", &self.release.to_string(), "as", abi]);
        Self::at(&cache::entry(&name, |prefix| {
            let copy = self.copy_to(prefix)?;
            let (libibverbs, stock) = (copy.libibverbs()?, copy.stock_provider()?);
            let old_abi = self.abi()?;
            if abi != old_abi {
                let mut rename = Command::new(python::environment(&[LIEF])?.join("bin/python"));
                rename.arg(root().join("crates/testbed/rename_abi.py")).args([&old_abi, abi]);
                rename.args([&libibverbs, &stock]).stdout_text()?;
                fs::rename(copy.plugin(&old_abi), copy.plugin(abi))?;
            }
            let drivers = prefix.join("etc/libibverbs.d");
            fs::create_dir_all(&drivers)?;
            fs::write(drivers.join("efa.driver"), "driver efa\n")?;
            // conda's builds leave room after each path, for a longer prefix.
            let plugins = self.lib_dir.join(format!("libibverbs/lib%s-rdmav{old_abi}.so"));
            replace_string(&libibverbs, plugins, format!("$ORIGIN/libibverbs/lib%s-rdmav{abi}.so"))?;
            replace_string(&libibverbs, self.prefix.join("etc/libibverbs.d"), drivers)
        })?)
    }

    /// Copies libibverbs and the stock provider to a new prefix, and links the rest.
    pub fn copy_to(&self, prefix: &Path) -> Result<Self> {
        let lib_dir = prefix.join("lib");
        fs::create_dir_all(lib_dir.join("libibverbs"))?;
        for folder in ["bin", "include"] {
            symlink(self.prefix.join(folder), prefix.join(folder))?;
        }
        for netlink in ["libnl-3.so.200", "libnl-route-3.so.200"] {
            symlink(self.lib_dir.join(netlink), lib_dir.join(netlink))?;
        }
        let copy_library = |soname: &str| -> Result<PathBuf> {
            let file = self.lib_dir.join(soname).canonicalize()?;
            let name = file.file_name().context("a library has a name")?;
            fs::copy(&file, lib_dir.join(name))?;
            symlink(name, lib_dir.join(soname))?;
            Ok(name.into())
        };
        copy_library("libibverbs.so.1")?;
        let stock = copy_library("libefa.so.1")?;
        let copy = Self::at(prefix)?;
        symlink(Path::new("..").join(stock), copy.plugin(&self.abi()?))?;
        Ok(copy)
    }

    /// The file of its libibverbs.
    pub fn libibverbs(&self) -> Result<PathBuf> {
        Ok(self.lib_dir.join("libibverbs.so.1").canonicalize()?)
    }

    /// The name of its private ABI.
    pub fn abi(&self) -> Result<String> {
        let file = fs::read(self.libibverbs()?)?;
        let name = file.split(|&byte| byte == 0).find_map(|string| string.strip_prefix(b"IBVERBS_PRIVATE_"));
        Ok(String::from_utf8(name.context("libibverbs names no private ABI")?.to_vec())?)
    }

    /// Where a libibverbs with this ABI looks for its EFA provider.
    pub fn plugin(&self, abi: &str) -> PathBuf {
        self.lib_dir.join(format!("libibverbs/libefa-rdmav{abi}.so"))
    }
}

/// Replaces each C string in a file that ends in `old`. The NULs after it must leave room for `new`.
pub fn replace_string(file: &Path, old: impl AsRef<Path>, new: impl AsRef<Path>) -> Result<()> {
    let [old, new] = [old.as_ref(), new.as_ref()].map(|text| [text.as_os_str().as_bytes(), b"\0"].concat());
    let mut bytes = fs::read(file)?;
    let places: Vec<_> = (0..bytes.len()).filter(|&place| bytes[place..].starts_with(&old)).collect();
    ensure!(!places.is_empty(), "{} has no {}", file.display(), old.escape_ascii());
    for place in places {
        let room = &mut bytes[place..place + old.len().max(new.len())];
        ensure!(room[old.len()..].iter().all(|&byte| byte == 0), "no room for {}", new.escape_ascii());
        room.fill(0);
        room[..new.len()].copy_from_slice(&new);
    }
    Ok(fs::write(file, bytes)?)
}
