// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Gathering the files of an archive in a temporary folder.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use testbed::{CommandExt, root};

/// A folder that is deleted when this is dropped. Adding a file makes the folders above it.
pub struct Staging {
    parent: TempDir,
    top: String,
}

impl Staging {
    /// An empty folder, which a tarball will call `top`.
    pub fn new(top: &str) -> Result<Self> {
        Ok(Self { parent: tempfile::tempdir()?, top: top.into() })
    }

    /// Where a path within the folder is.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.parent.path().join(&self.top).join(inside.trim_start_matches('/'))
    }

    /// Adds a copy of a file, a link or a whole folder.
    pub fn copy(&self, source: &Path, inside: &str) -> Result<()> {
        let copy = self.prepare(inside)?;
        let failure = || format!("cannot copy {}", source.display());
        if source.symlink_metadata().with_context(failure)?.is_file() {
            return fs::copy(source, copy).map(drop).with_context(failure);
        }
        Command::new("cp").args(["--archive", "--no-target-directory"]).args([source, &copy]).run()
    }

    /// Adds such a copy to `folder`, under the name that it has.
    pub fn copy_into(&self, source: &Path, folder: &str) -> Result<()> {
        self.copy(source, &format!("{folder}/{}", source.file_name().unwrap_or_default().to_string_lossy()))
    }

    /// Adds a symbolic link.
    pub fn link(&self, target: &str, inside: &str) -> Result<()> {
        Ok(symlink(target, self.prepare(inside)?)?)
    }

    /// Adds a text file.
    pub fn write(&self, inside: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.prepare(inside)?, text)?)
    }

    /// Writes a compressed tarball. The same files and commit give the same bytes.
    pub fn write_tarball(&self, file: &Path) -> Result<()> {
        Command::new("tar")
            .args(["--create", "--use-compress-program=gzip -n", "--sort=name", "--format=gnu"])
            .args(["--owner=0", "--group=0", "--numeric-owner", "--mode=u+rwX,go=rX"])
            .arg(format!("--mtime=@{}", commit_time()?))
            .arg("--file")
            .arg(file)
            .arg("--directory")
            .arg(self.parent.path())
            .arg(&self.top)
            .run()
    }

    fn prepare(&self, inside: &str) -> Result<PathBuf> {
        let path = self.path(inside);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(path)
    }
}

/// The time that packages give their files, in seconds since 1970: that of the last commit. An unpacked source
/// tarball has no commits, but its files carry that time.
pub fn commit_time() -> Result<String> {
    let mut git = Command::new("git");
    match git.args(["--git-dir=.git", "log", "-1", "--format=%ct"]).current_dir(root()).stdout_text() {
        Ok(seconds) => Ok(seconds.trim().into()),
        Err(_) => Ok(root().join("Cargo.toml").metadata()?.mtime().to_string()),
    }
}
