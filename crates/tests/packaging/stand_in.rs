// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Stand-ins for builds of rdma-core that cannot be installed here: other distributions', AWS's, and future ones.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use testbed::{CommandExt, RdmaCore, root};

/// conda-forge's libibverbs and stock provider, changed to look like another build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StandIn {
    /// Release 56, as a distribution ships it.
    Distribution,
    /// A vendor's build, with the layout of release 65 and the private ABI `64amzn0`.
    Vendor,
    /// A release whose private ABI, 66, the provider does not know.
    UnknownAbi,
    /// A release whose private ABI the provider knows, but whose libefa has the symbol version EFA_1.8.
    LaterSymbols,
}

impl StandIn {
    /// The version of its packages. Each stand-in's is above the one before, and a vendor's need not be a release.
    pub fn package_version(self) -> &'static str {
        match self {
            Self::Distribution => "56.0",
            Self::Vendor => "2407amzn0",
            Self::UnknownAbi => "2408",
            Self::LaterSymbols => "2409",
        }
    }

    /// The name of the stock provider's file.
    pub fn stock_library(self) -> &'static str {
        match self {
            Self::Distribution => "libefa.so.1.3.56.0",
            Self::Vendor => "libefa.so.1.7.64.0amzn0",
            Self::UnknownAbi => "libefa.so.1.7.66.0",
            Self::LaterSymbols => "libefa.so.1.8.67.0",
        }
    }

    /// The name by which its libibverbs opens the provider.
    pub fn plugin(self) -> String {
        format!("libefa-rdmav{}.so", self.abi())
    }

    fn abi(self) -> &'static str {
        match self {
            Self::Distribution => "34",
            Self::Vendor => "64amzn0",
            Self::UnknownAbi => "66",
            Self::LaterSymbols => "65",
        }
    }

    fn source(self) -> Result<RdmaCore> {
        match self {
            Self::Distribution => RdmaCore::conda(56),
            Self::Vendor | Self::UnknownAbi => RdmaCore::latest()?.with_abi(self.abi()),
            Self::LaterSymbols => RdmaCore::latest(),
        }
    }

    /// Writes libibverbs under `tree`, for a system on which it is in `libdir` and reads `etc`/libibverbs.d.
    pub fn write_libibverbs(self, tree: &Path, libdir: &str, etc: &str) -> Result<()> {
        let mut library = fs::read(self.source()?.lib_dir.join("libibverbs.so.1"))?;
        let plugins = format!("/libibverbs/lib%s-rdmav{}.so", self.abi());
        move_path(&mut library, &plugins, libdir)?;
        move_path(&mut library, "/libibverbs.d", etc)?;
        let name = self.stock_library().replace("libefa", "libibverbs");
        write(&inside(tree, libdir)?.join(&name), &library)?;
        link(&name, &inside(tree, libdir)?.join("libibverbs.so.1"))
    }

    /// Writes the stock provider, its links and its `.driver` file in the same way.
    pub fn write_provider(self, tree: &Path, libdir: &str, etc: &str) -> Result<()> {
        let mut library = fs::read(self.source()?.stock_provider()?)?;
        if self == Self::LaterSymbols {
            // A version node has its name and that name's ELF hash.
            replace_all(&mut library, b"EFA_1.7\0", b"EFA_1.8\0")?;
            replace_all(&mut library, &elf_hash("EFA_1.7").to_le_bytes(), &elf_hash("EFA_1.8").to_le_bytes())?;
        }
        let (name, plugins) = (self.stock_library(), inside(tree, &format!("{libdir}/libibverbs"))?);
        write(&inside(tree, libdir)?.join(name), &library)?;
        link(name, &inside(tree, libdir)?.join("libefa.so.1"))?;
        link(&format!("../{name}"), &plugins.join(self.plugin()))?;
        write(&inside(tree, &format!("{etc}/libibverbs.d"))?.join("efa.driver"), b"driver efa\n")
    }
}

/// Builds the programs of `which_provider.c` in `folder`. They have no search path of their own.
///
/// `plain` uses libibverbs alone, `linked` calls libefa too, and `later` needs the libefa of [`StandIn::LaterSymbols`].
pub fn build_probes(folder: &Path) -> Result<()> {
    let (rdma, later) = (RdmaCore::latest()?, tempfile::tempdir()?);
    StandIn::LaterSymbols.write_provider(later.path(), "/", "/")?;
    fs::create_dir_all(folder)?;
    let linked = ["-DCALLS_EFADV", "-l:libefa.so.1"];
    let programs = [("plain", &[][..]), ("linked", &linked), ("later", &[linked[0], linked[1], "-DNEWEST_SYMBOL"])];
    programs.into_iter().try_for_each(|(name, flags)| {
        Command::new("cc")
            .arg(root().join("crates/tests/packaging/c/which_provider.c"))
            .args(["-D_GNU_SOURCE", "-Wall", "-Werror", "-Wl,--allow-shlib-undefined", "-o"])
            .arg(folder.join(name))
            .arg(format!("-I{}/include", rdma.prefix.display()))
            .args([later.path(), &rdma.lib_dir].map(|dir| format!("-L{}", dir.display())))
            .args(flags)
            .args(["-libverbs", "-ldl"])
            .stdout_text()
            .map(drop)
    })
}

fn inside(tree: &Path, folder: &str) -> Result<PathBuf> {
    let path = tree.join(folder.trim_start_matches('/'));
    fs::create_dir_all(&path)?;
    Ok(path)
}

/// Replaces a file as a package manager does, without writing through a link.
fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let _absent = fs::remove_file(path);
    Ok(fs::write(path, bytes)?)
}

fn link(target: &str, path: &Path) -> Result<()> {
    let _absent = fs::remove_file(path);
    Ok(symlink(target, path)?)
}

/// Moves the compiled-in path that ends in `tail` to `folder`. conda leaves room after its paths for longer ones.
fn move_path(library: &mut [u8], tail: &str, folder: &str) -> Result<()> {
    let ending = format!("{tail}\0");
    let at = library.windows(ending.len()).position(|bytes| bytes == ending.as_bytes());
    let at = at.with_context(|| format!("libibverbs has no path that ends in {tail}"))?;
    let start = library[..at].iter().rposition(|&byte| byte == 0).map_or(0, |terminator| terminator + 1);
    library[start..at + tail.len()].fill(0);
    let path = format!("{folder}{ending}");
    let room = &mut library[start..start + path.len()];
    ensure!(room.iter().all(|&byte| byte == 0), "libibverbs has no room for {path}");
    room.copy_from_slice(path.as_bytes());
    Ok(())
}

fn replace_all(library: &mut [u8], old: &[u8], new: &[u8]) -> Result<()> {
    let places: Vec<_> = (0..library.len()).filter(|&at| library[at..].starts_with(old)).collect();
    ensure!(!places.is_empty(), "the library has no {old:x?}");
    places.into_iter().for_each(|at| library[at..at + new.len()].copy_from_slice(new));
    Ok(())
}

fn elf_hash(name: &str) -> u32 {
    name.bytes().fold(0, |hash, byte| {
        let hash = (hash << 4) + u32::from(byte);
        (hash ^ ((hash >> 24) & 0xf0)) & 0x0fff_ffff
    })
}
