// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Disposable Debian systems.

use std::ffi::OsStr;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use testbed::{CommandExt, Missing, cache, debian, progress, root};

/// A root folder that is deleted when this is dropped.
///
/// Its only mount is a `/proc` in each command's own namespace, which ends with the command.
pub struct ScratchRoot(TempDir);

impl ScratchRoot {
    /// A minimal system, as debootstrap makes it. `suite` is a release's name, such as `bookworm`.
    pub fn minimal(suite: &str) -> Result<Self> {
        Self::copy_of(&minimal_image(suite)?)
    }

    /// A Debian 12 system with lintian and the build dependencies in `debian/control`.
    pub fn builder() -> Result<Self> {
        let minimal = minimal_image("bookworm")?;
        let control = fs::read_to_string(root().join("debian/control"))?;
        let mut hasher = DefaultHasher::new();
        control.split("\n\n").next().hash(&mut hasher);
        let name = format!("debian-12-builder-{:016x}", hasher.finish());
        Self::copy_of(&cache::entry(&name, |image| {
            progress(&format!("Installing the build tools into {}", image.display()));
            copy_tree(&minimal, image)?;
            fs::create_dir_all(image.join("tmp/source/debian"))?;
            fs::write(image.join("tmp/source/debian/control"), control)?;
            let script = "apt-get update
                apt-get build-dep --yes --no-install-recommends /tmp/source
                apt-get install --yes --no-install-recommends lintian
                apt-get clean
                rm -r /tmp/source";
            shell(image, &[], script).stdout_text().map(drop)
        })?)
    }

    fn copy_of(image: &Path) -> Result<Self> {
        // Not in /tmp, which may forbid device nodes.
        let dir = cache::scratch_dir()?;
        copy_tree(image, dir.path())?;
        Ok(Self(dir))
    }

    /// Where a path of this system is on the host.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.0.path().join(inside.trim_start_matches('/'))
    }

    /// A shell script that sees the host's network.
    pub fn online(&self, script: &str) -> Command {
        shell(self.0.path(), &[], script)
    }

    /// A shell script with no network. Its own loopback interface is down.
    pub fn offline(&self, script: &str) -> Command {
        shell(self.0.path(), &["--net"], script)
    }
}

fn minimal_image(suite: &str) -> Result<PathBuf> {
    ensure!(rustix::process::geteuid().is_root(), Missing("a scratch Debian root needs root".into()));
    cache::entry(&format!("debian-{suite}-root"), |image| {
        debian::ensure_program("debootstrap", "debootstrap")?;
        progress(&format!("Installing Debian {suite} into {}", image.display()));
        unshare()
            .args(["debootstrap", "--variant=minbase", suite])
            .arg(image)
            .args(hosts_mirror())
            // Outside CI the package is only unpacked, and its script would look in /usr/share.
            .env("DEBOOTSTRAP_DIR", debian::path("/usr/share/debootstrap"))
            .stdout_text()
            .map(drop)
            .context("debootstrap failed")
    })
}

/// The Debian mirror that the host's apt uses. Without one, debootstrap chooses.
fn hosts_mirror() -> Option<String> {
    let mirrors = Command::new("apt-get")
        .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
        .stdout_text()
        .ok()?;
    let mirror = mirrors.lines().find(|uri| uri.starts_with("http"))?;
    Some(mirror.to_owned())
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    Command::new("cp").args(["--archive", "--reflink=auto", "--no-target-directory"]).args([from, to]).run()?;
    // The cache marks a finished entry with this file.
    fs::remove_file(to.join(".complete"))?;
    // The host's name servers may have changed since the image was made.
    if let Ok(resolver) = fs::read("/etc/resolv.conf") {
        let copy = to.join("etc/resolv.conf");
        // It may be a link that leads out of the root.
        let _absent = fs::remove_file(&copy);
        fs::write(copy, resolver)?;
    }
    Ok(())
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command
}

fn shell(root: &Path, namespaces: &[&str], script: &str) -> Command {
    let is_proxy = |name: &OsStr| name.to_string_lossy().to_lowercase().ends_with("_proxy");
    let mut command = unshare();
    command
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| is_proxy(name)))
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("HOME", "/root")
        .env("LC_ALL", "C.UTF-8")
        .env("DEBIAN_FRONTEND", "noninteractive")
        .args(namespaces)
        .arg("--root")
        .arg(root)
        .args(["/bin/sh", "-euc", script]);
    command
}
