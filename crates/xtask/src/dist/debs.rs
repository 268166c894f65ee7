// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Building the Debian packages from the source tarball.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use testbed::{CommandExt, root};

use crate::tarball::top_folder;
use crate::{ScratchRoot, VERSION, entries};

/// Whether this host has the build dependencies; if not, what it lacks.
pub fn check_host() -> Result<()> {
    Command::new("dpkg-checkbuilddeps").current_dir(root()).stdout_text().map(drop)
}

/// Builds with the host's tools, and returns the files that it added to `out`.
pub fn build_on_host(tarball: &Path, out: &Path) -> Result<Vec<PathBuf>> {
    let work = tempfile::tempdir_in(out)?;
    let script = prepare(tarball, work.path())?;
    Command::new("sh").args(["-euc", &script]).current_dir(work.path()).run()?;
    collect(work.path(), out)
}

/// Builds with Debian 12's tools and no network, and requires that lintian find no error.
pub fn build_in_scratch_root(tarball: &Path, out: &Path) -> Result<Vec<PathBuf>> {
    let root = ScratchRoot::builder()?;
    let work = root.path("/build");
    fs::create_dir(&work)?;
    let build = prepare(tarball, &work)?;
    let script = format!(
        "chown -R nobody /build
        cd /build
        setpriv --reuid=nobody --regid=nogroup --clear-groups env HOME=/nonexistent sh -euc '
            rustc --version
            ({build})
            lintian --fail-on error ./*.changes'"
    );
    root.offline(&script).run()?;
    collect(&work, out)
}

/// Returns the script that builds in `work`.
fn prepare(tarball: &Path, work: &Path) -> Result<String> {
    let original = format!("libefa-rs_{VERSION}.orig.tar.gz");
    fs::copy(tarball, work.join(&original))?;
    Ok(format!("tar xf {original}; cd {}; dpkg-buildpackage --no-sign", top_folder()))
}

fn collect(work: &Path, out: &Path) -> Result<Vec<PathBuf>> {
    entries(work)?
        .into_iter()
        .filter(|path| path.is_file())
        .map(|path| {
            let copy = out.join(path.strip_prefix(work)?);
            fs::copy(path, &copy)?;
            Ok(copy)
        })
        .collect()
}
