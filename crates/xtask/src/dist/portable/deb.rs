// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The portable .deb: the provider and the tools in one package, with the scripts of those in `debian/`.
//!
//! It is put together with `tar` and `ar`, so that any distribution can make it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use testbed::{CommandExt, root};

use super::tree::{DOCS, Tree};
use super::{Architecture, Binaries, OLDEST_GLIBC};
use crate::staging::Staging;
use crate::{VERSION, entries, library_name};

/// The package's version, which tells it from one that was built from source.
pub fn version() -> String {
    format!("{VERSION}-1+portable")
}

/// Writes the package.
pub fn write(tree: &Tree, file: &Path) -> Result<()> {
    let libdir = format!("/usr/lib/{}-linux-gnu", tree.architecture);
    let data = data(tree, &libdir)?;
    let members = Staging::new(".")?;
    members.write("debian-binary", "2.0\n")?;
    control(&data, tree.architecture, &libdir)?.write_tarball(&members.path("control.tar.gz"))?;
    data.write_tarball(&members.path("data.tar.gz"))?;
    Command::new("ar")
        .args(["rcD", "package.deb", "debian-binary", "control.tar.gz", "data.tar.gz"])
        .current_dir(members.path("."))
        .run()?;
    fs::copy(members.path("package.deb"), file)?;
    Ok(())
}

fn data(tree: &Tree, libdir: &str) -> Result<Staging> {
    let data = Staging::new(".")?;
    for name in [&library_name(), "libefa.so.1", "efa-sim"] {
        data.copy_into(&tree.path("lib").join(name), libdir)?;
    }
    for path in ["bin/efa-doctor", "share/man/man1", DOCS] {
        data.copy(&tree.path(path), &format!("usr/{path}"))?;
    }
    Command::new("gzip").arg("-9n").args(entries(&data.path("usr/share/man/man1"))?).run()?;
    for name in Binaries::LAUNCHERS {
        data.link(&format!("{}/efa-sim/{name}", libdir.replacen("/usr", "..", 1)), &format!("usr/bin/{name}"))?;
    }
    data.copy_into(&root().join("scripts/rdma-core.sh"), "usr/share/libefa-rs")?;
    data.copy_into(&root().join("debian/copyright"), &format!("usr/{DOCS}"))?;
    Ok(data)
}

fn control(data: &Staging, architecture: Architecture, libdir: &str) -> Result<Staging> {
    let read = |name| fs::read_to_string(root().join("debian").join(name));
    let measure = |script| Command::new("sh").args(["-euc", script]).current_dir(data.path(".")).stdout_text();
    let source = read("control")?;
    let maintainer = source.lines().find_map(|line| line.strip_prefix("Maintainer: "));
    let fields = read("control-portable.in")?
        .replace("@VERSION@", &version())
        .replace("@ARCHITECTURE@", architecture.debian_name())
        .replace("@MAINTAINER@", maintainer.context("debian/control names no maintainer")?)
        .replace("@SIZE@", measure("du --summarize --apparent-size -k | cut -f 1")?.trim())
        .replace("@GLIBC@", OLDEST_GLIBC);

    let control = Staging::new(".")?;
    control.write("control", &fields)?;
    control.write("md5sums", &measure("find usr -type f -exec md5sum {} + | LC_ALL=C sort -k 2")?)?;
    // Without this, dpkg-shlibdeps would fail on any program that is linked with -lefa on the host.
    control.write("shlibs", "libefa 1 libefa-rs\n")?;
    control.write("triggers", &(read("triggers.in")?.replace("@LIBDIR@", libdir) + "activate-noawait ldconfig\n"))?;
    let script = read("diversions.in")?.replace("@PATHS@", "@LIBDIR@/libefa.so.1").replace("@LIBDIR@", libdir);
    for name in ["preinst", "postinst", "postrm"] {
        control.write(name, &script)?;
        fs::set_permissions(control.path(name), Permissions::from_mode(0o755))?;
    }
    Ok(control)
}
