// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Writing the small files and links of a stand-in for sysfs, and reading the real one's.

use std::fs;
use std::io::Result;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// The folder of one host. Paths in it are written as from `/`, without that slash.
pub struct Tree {
    pub root: PathBuf,
    /// The folder of an earlier host. Files that it has too are links to its own, which saves most of the space.
    pub twin: Option<PathBuf>,
}

impl Tree {
    /// Does something to a file, and makes its folder if that turns out to be needed.
    pub fn at<T>(&self, path: &str, make: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let path = self.root.join(path);
        make(&path).or_else(|_| path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(&path)))
    }

    /// Makes a file that will never change.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let twin = self.twin.as_ref().map(|twin| twin.join(path));
        let same = twin.filter(|twin| fs::read(twin).is_ok_and(|bytes| bytes == content.as_ref()));
        let linked = same.is_some_and(|same| self.at(path, |path| fs::hard_link(&same, path)).is_ok());
        if linked { Ok(()) } else { self.at(path, |path| fs::write(path, &content)) }
    }

    /// Makes files in one folder, each from its name and its line.
    pub fn write_lines<'a>(&self, folder: &str, files: impl IntoIterator<Item = (&'a str, String)>) -> Result<()> {
        files.into_iter().try_for_each(|(file, line)| self.write(&format!("{folder}/{file}"), line + "\n"))
    }

    /// Makes a relative link, as sysfs does.
    pub fn link(&self, path: &str, target: &str) -> Result<()> {
        let target = "../".repeat(path.matches('/').count() - 1) + target.trim_start_matches("sys/");
        self.at(path, |path| symlink(&target, path))
    }
}

/// What a folder holds, or nothing if it cannot be read.
pub fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A file's line, or nothing if it cannot be read.
pub fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default().trim().to_owned()
}
