// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Downloading Debian packages and unpacking them, which needs no root and leaves the system alone.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, iter};

use anyhow::{Result, bail};
use tempfile::TempDir;

use crate::{CommandExt, Missing, cache, files_in, find_program, progress};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// A source of Debian packages. It is reached through the host's apt, with a state of its own in the cache.
///
/// Packages are named as for `apt-get`: `NAME`, `NAME/SUITE` or `NAME=VERSION`.
#[derive(Clone, Debug)]
pub struct Archive {
    /// Empty for the host's own sources.
    suites: Vec<String>,
    architecture: Option<String>,
}

impl Archive {
    /// The sources from which the host installs its packages.
    pub fn host() -> Self {
        Self::suites(&[])
    }

    /// One suite of Debian, such as `trixie`, on the host's mirror.
    pub fn suite(suite: &str) -> Self {
        Self::suites(&[suite])
    }

    /// Several suites together, such as `bookworm` and `bookworm-security`. Backports win over the others.
    pub fn suites(suites: &[&str]) -> Self {
        Self { suites: suites.iter().map(|&suite| suite.to_owned()).collect(), architecture: None }
    }

    /// Chooses an architecture other than the host's, by Debian's name for it, such as `arm64`.
    pub fn architecture(self, architecture: &str) -> Self {
        Self { architecture: Some(architecture.to_owned()), ..self }
    }

    /// Returns a cached root folder that holds `packages` and everything that they depend on.
    pub fn unpack(&self, packages: &[&str]) -> Result<PathBuf> {
        self.cached("with", packages, |apt| apt.download_with_dependencies(packages))
    }

    /// Returns a cached root folder that holds `packages` and nothing else.
    pub fn unpack_alone(&self, packages: &[&str]) -> Result<PathBuf> {
        self.cached("only", packages, |apt| apt.download(packages))
    }

    fn cached(&self, kind: &str, packages: &[&str], download: impl Fn(&Apt) -> Result<TempDir>) -> Result<PathBuf> {
        let name = self.name();
        cache::entry(&cache::name_for(&[&[&name, kind], packages].concat()), |root| {
            progress(&format!("Getting {} from Debian into {}", packages.join(" "), root.display()));
            let debs = download(&self.open()?)?;
            extract_all(&debs, root)?;
            // From Debian 13 on, packages leave these links to the installer, and the dynamic loader needs them.
            for dir in ["bin", "lib", "lib64", "sbin"] {
                let (link, target) = (root.join(dir), Path::new("usr").join(dir));
                if root.join(&target).exists() && link.symlink_metadata().is_err() {
                    symlink(target, link)?;
                }
            }
            Ok(())
        })
    }

    fn name(&self) -> String {
        let suites = if self.suites.is_empty() { &[host_release()][..] } else { &self.suites };
        let words = iter::once("apt").chain(suites.iter().chain(&self.architecture).map(String::as_str));
        words.collect::<Vec<_>>().join("-")
    }

    /// Locks the archive's state and brings its lists of packages up to date.
    pub(super) fn open(&self) -> Result<Apt> {
        if find_program("apt-get").is_none() {
            bail!(Missing("Debian's packages can be fetched only where there is apt".into()));
        }
        let sources = self.sources()?;
        let state = cache::dir()?.join(self.name());
        let mut apt = Apt { options: Vec::new(), _lock: cache::lock(&self.name())? };
        for dir in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(state.join(dir))?;
        }
        apt.options.extend(
            ["Debug::NoLocking=true", "Dir::State::status=/dev/null", "Acquire::Languages=none"].map(String::from),
        );
        let mut paths = vec![("State", ""), ("State::lists", "lists"), ("Cache", ""), ("Cache::archives", "archives")];
        if let Some(sources) = sources {
            fs::write(state.join("sources.list"), sources)?;
            // The host's own sources and its preferences among them do not apply.
            paths.extend([
                ("Etc::sourcelist", "sources.list"),
                ("Etc::sourceparts", "none"),
                ("Etc::preferences", "none"),
                ("Etc::preferencesparts", "none"),
            ]);
            let preferred = self.suites.iter().find(|suite| suite.ends_with("-backports"));
            apt.options.push(format!("APT::Default-Release={}", preferred.map_or("", String::as_str)));
        }
        apt.options.extend(paths.iter().map(|(key, path)| format!("Dir::{key}={}", state.join(path).display())));
        if let Some(architecture) = &self.architecture {
            apt.options.extend(["Architecture", "Architectures"].map(|key| format!("APT::{key}={architecture}")));
        }
        update(apt.apt_get());
        Ok(apt)
    }

    /// The text of `sources.list`, or `None` for the host's own.
    fn sources(&self) -> Result<Option<String>> {
        if self.suites.is_empty() {
            return Ok(None);
        }
        let host = Self::host().open()?;
        let lines = self.suites.iter().map(|suite| {
            let label = if suite.ends_with("-security") { "Debian-Security" } else { "Debian" };
            Ok(format!("deb [signed-by={KEYRING}] {} {suite} main\n", host.mirror(label)?))
        });
        lines.collect::<Result<_>>().map(Some)
    }
}

/// Exclusive use of one archive's apt state.
pub(super) struct Apt {
    options: Vec<String>,
    _lock: fs::File,
}

impl Apt {
    fn apt_get(&self) -> Command {
        let mut command = Command::new("apt-get");
        command.args(self.options.iter().flat_map(|option| ["-o", option]));
        command
    }

    /// The address of the source whose `Release` file has this label.
    fn mirror(&self, label: &str) -> Result<String> {
        let query = ["indextargets", "--format", "$(REPO_URI)", &format!("Label: {label}")];
        let mirrors = self.apt_get().args(query).stdout_text()?;
        let first = mirrors.lines().next().map(str::to_owned);
        Ok(first.ok_or_else(|| Missing(format!("add a {label} mirror to apt's sources")))?)
    }

    /// Downloads `packages` and nothing else.
    pub(super) fn download(&self, packages: &[impl AsRef<OsStr>]) -> Result<TempDir> {
        let debs = cache::scratch_dir()?;
        self.apt_get().arg("download").args(packages).current_dir(&debs).stdout_text()?;
        Ok(debs)
    }

    /// Downloads what installing `packages` on an empty system would.
    fn download_with_dependencies(&self, packages: &[&str]) -> Result<TempDir> {
        let debs = cache::scratch_dir()?;
        fs::create_dir(debs.path().join("partial"))?;
        self.apt_get()
            .args(["-o", &format!("Dir::Cache::archives={}", debs.path().display())])
            .args(["install", "--yes", "--download-only", "--no-install-recommends"])
            .args(packages)
            .stdout_text()?;
        Ok(debs)
    }

    /// Names the packages that installing `packages` would add to the host.
    pub(super) fn absent_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let plan = self
            .apt_get()
            .args(["-o", "Dir::State::status=/var/lib/dpkg/status", "install", "--simulate", "--no-install-recommends"])
            .args(packages)
            .stdout_text()?;
        // The line of a new package is `Inst NAME (VERSION ...`. That of an upgrade has `[OLD]` after the name.
        let steps = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split_once(' '));
        Ok(steps.filter(|(_, rest)| rest.starts_with('(')).map(|(name, _)| name.to_owned()).collect())
    }
}

/// Unpacks the files of every package in `debs` under `root`, and runs none of their scripts.
pub(super) fn extract_all(debs: &TempDir, root: &Path) -> Result<()> {
    for deb in files_in(debs.path(), "deb")? {
        Command::new("dpkg-deb").arg("--extract").arg(deb).arg(root).stdout_text()?;
    }
    Ok(())
}

/// Updates apt's lists. A source that fails may not concern our packages, and if it does, fetching them fails too.
pub(super) fn update(mut apt_get: Command) {
    if let Err(error) = apt_get.arg("update").stdout_text() {
        eprintln!("{error:#}");
    }
}

/// The host's distribution and release, such as `debian13`. What is cached for one does not serve another.
pub(super) fn host_release() -> String {
    let text = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let value = |key| text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default().trim_matches('"');
    format!("{}{}", value("ID="), value("VERSION_ID="))
}
