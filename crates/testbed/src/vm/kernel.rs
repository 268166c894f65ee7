// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Debian's kernels, with the EFA driver that Debian does not ship built from their source package.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs, iter};

use anyhow::{Context, Result, bail};
use walkdir::{DirEntry, WalkDir};

use super::tools::Tools;
use crate::debian::{self, Archive};
use crate::{CommandExt, Missing, cache, progress, root};

/// What a guest needs. A module that has no file is built into the kernel.
const MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "virtiofs", "ib_uverbs", "efa"];

/// Which Linux a guest runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Debian 12's, Linux 6.1.
    Old,
    /// The newest backport to Debian 13, which has completion counters.
    New,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Old => "old",
            Self::New => "new",
        })
    }
}

impl Kernel {
    /// Both, the old one first.
    pub const BOTH: [Self; 2] = [Self::Old, Self::New];

    /// Gets and builds what a guest of this kernel needs, unless it is in the cache. A boot does so too.
    pub fn prepare(self) -> Result<()> {
        self.folder(&Tools::get()?).map(drop)
    }

    /// The cached folder with `vmlinuz`, and with `modules`, whose files sort in the order of loading.
    pub(super) fn folder(self, tools: &Tools) -> Result<PathBuf> {
        cache::entry(&format!("vm-kernel-{self}"), |folder| self.build(tools, folder))
    }

    fn archive(self) -> Archive {
        match self {
            Self::Old => Archive::suite("bookworm"),
            Self::New => Archive::suites(&["trixie", "trixie-backports"]),
        }
    }

    fn build(self, tools: &Tools, folder: &Path) -> Result<()> {
        if let Err(error) = in_namespaces(tools).arg("-c").arg("true").stdout_text() {
            bail!(Missing(format!("allow unprivileged user namespaces, in which efa.ko is built ({error})")));
        }
        // The headers bring the compiler that the kernel was built with.
        let packages = ["linux-image-cloud-amd64", "linux-headers-cloud-amd64", "make", "busybox-static"];
        let system = self.archive().unpack(&packages)?;
        let release = fs::read_dir(system.join("usr/src"))?
            .filter_map(|entry| Some(entry.ok()?.file_name().to_str()?.strip_prefix("linux-headers-")?.to_owned()))
            .find(|release| release.ends_with("-cloud-amd64"))
            .context("the kernel's packages hold no headers")?;

        let scratch = cache::scratch_dir()?;
        let driver = self.driver_source(&system, &release, scratch.path())?;
        progress(&format!("Building efa.ko for Linux {release}"));
        let script = root().join("crates/testbed/vm/build-efa.sh");
        in_namespaces(tools).arg(script).arg(&system).arg(&release).arg(&driver).stdout_text()?;

        let installed = system.join("lib/modules").join(&release);
        let shipped = WalkDir::new(installed.join("kernel")).into_iter().map(|entry| entry.map(DirEntry::into_path));
        let files = iter::once(Ok(driver.join("efa.ko"))).chain(shipped).collect::<Result<_, _>>()?;
        let mut modules = Modules { tools, files, loaded: Vec::new() };
        MODULES.iter().try_for_each(|name| modules.add(name))?;
        fs::create_dir_all(folder.join("modules"))?;
        for (index, (name, image)) in modules.loaded.iter().enumerate() {
            fs::write(folder.join(format!("modules/{index:02}-{name}.ko")), image)?;
        }
        let images = [installed.join("vmlinuz"), system.join(format!("boot/vmlinuz-{release}"))];
        let image = images.iter().find(|image| image.is_file()).context("the kernel's packages hold no kernel")?;
        fs::copy(image, folder.join("vmlinuz"))?;
        Ok(())
    }

    /// Unpacks the driver's folder of the kernel's source under `scratch`, and returns its path.
    fn driver_source(self, system: &Path, release: &str, scratch: &Path) -> Result<PathBuf> {
        let series: Vec<_> = release.split(|c: char| !c.is_ascii_digit()).take(2).collect();
        let package = format!("linux-source-{}", series.join("."));
        // The archive may hold the source of a later kernel too. The kernel's banner names its own.
        let banner = system.join(format!("usr/src/linux-headers-{release}/include/generated/utsversion.h"));
        let banner = fs::read_to_string(&banner).with_context(|| format!("no {}", banner.display()))?;
        let version = banner.split(' ').skip_while(|&word| word != "Debian").nth(1).context("no Debian version")?;
        // Signed kernels reach the archive some days after their source, which by then has replaced the last.
        let unpack = |name: &str| self.archive().unpack_alone(&[name]);
        let source = unpack(&format!("{package}={version}")).or_else(|_| unpack(&package))?;

        progress(&format!("Taking the driver's source out of {package}"));
        let driver = format!("{package}/drivers/infiniband/hw/efa");
        let tarball = source.join(format!("usr/src/{package}.tar.xz"));
        debian::ensure_program("xz", "xz-utils")?;
        // `--occurrence` stops after the driver, which spares decompressing the rest of the kernel.
        Command::new("tar")
            .args(["--occurrence", "-xJof"])
            .arg(tarball)
            .arg(&driver)
            .current_dir(scratch)
            .stdout_text()?;
        Ok(scratch.join(driver))
    }
}

/// A shell that may mount and chroot.
fn in_namespaces(tools: &Tools) -> Command {
    let mut command = tools.busybox("unshare");
    command.args(["--map-root-user", "--mount"]).arg(tools.busybox_file()).arg("sh");
    command
}

/// Puts modules in an order in which each comes after those that it depends on.
struct Modules<'a> {
    tools: &'a Tools,
    files: Vec<PathBuf>,
    /// Each one's name and uncompressed content.
    loaded: Vec<(String, Vec<u8>)>,
}

impl Modules<'_> {
    fn add(&mut self, name: &str) -> Result<()> {
        let is_named =
            |file: &&PathBuf| [".ko", ".ko.xz"].iter().any(|ending| file.ends_with(format!("{name}{ending}")));
        let Some(file) = self.files.iter().find(is_named) else { return Ok(()) };
        if self.loaded.iter().any(|(loaded, _)| loaded == name) {
            return Ok(());
        }
        let image = match file.extension().is_some_and(|extension| extension == "xz") {
            true => self.tools.busybox("xzcat").arg(file).output()?.stdout,
            false => fs::read(file)?,
        };
        let needs = image.split(|&byte| byte == 0).find_map(|text| text.strip_prefix(b"depends="));
        let needs = needs.with_context(|| format!("{} is not a kernel module", file.display()))?;
        std::str::from_utf8(needs)?.split_terminator(',').try_for_each(|needed| self.add(needed))?;
        self.loaded.push((name.to_owned(), image));
        Ok(())
    }
}
