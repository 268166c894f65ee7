// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Making the files of Debian packages work under a root other than `/`.

use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::CommandExt;

/// An ELF header up to and including `e_machine`, which is its last two bytes.
type Header = [u8; 20];

/// The folder of the shared libraries under `root`.
pub fn library_dir(root: &Path) -> PathBuf {
    root.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH))
}

/// Returns the place under `root` of a file that a package installs at `path`. `/bin` and `/lib` are merged into
/// `/usr`, as on an installed system.
pub fn inside(root: &Path, path: &Path) -> PathBuf {
    let path = path.strip_prefix("/").unwrap_or(path);
    let is_merged = ["bin", "sbin", "lib"].iter().any(|dir| path.starts_with(dir));
    if is_merged { root.join("usr").join(path) } else { root.join(path) }
}

/// Moves the files under `staging` to `root`, and points them at each other and at what `root` already has.
///
/// Each file is changed before it is moved, since another test may start using `root` at any moment.
pub fn move_into(staging: &Path, root: &Path, patchelf: &Path) -> Result<()> {
    let relocation = Relocation { staging, root, patchelf, own_header: header(Path::new("/proc/self/exe"))? };
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(staging) {
        let entry = entry?;
        if !entry.file_type().is_dir() {
            files.push(entry.path().strip_prefix(staging)?.to_owned());
        }
    }
    for file in &files {
        relocation.adjust(file).with_context(|| format!("cannot relocate /{}", file.display()))?;
    }
    // A program that can be found must be able to run, so programs come last.
    files.sort_by_key(|file| file.parent().is_some_and(|dir| dir.ends_with("bin") || dir.ends_with("sbin")));
    for file in &files {
        let destination = inside(root, file);
        fs::create_dir_all(destination.parent().unwrap_or(root))?;
        fs::rename(staging.join(file), destination)?;
    }
    Ok(())
}

struct Relocation<'a> {
    staging: &'a Path,
    root: &'a Path,
    patchelf: &'a Path,
    own_header: Header,
}

impl Relocation<'_> {
    /// Returns where the absolute `path` will be under the root, unless it is the host that has it.
    fn private(&self, path: &Path) -> Option<PathBuf> {
        let (relative, private) = (path.strip_prefix("/").ok()?, inside(self.root, path));
        let unmerged = relative.strip_prefix("usr").unwrap_or(relative);
        let places = [private.clone(), inside(self.staging, path), self.staging.join(unmerged)];
        places.iter().any(|place| place.symlink_metadata().is_ok()).then_some(private)
    }

    fn private_or_hosts(&self, path: &str) -> String {
        self.private(Path::new(path)).map_or_else(|| path.to_owned(), |path| path.display().to_string())
    }

    fn adjust(&self, file: &Path) -> Result<()> {
        let staged = self.staging.join(file);
        if staged.is_symlink() {
            return self.adjust_link(file);
        }
        let header = header(&staged)?;
        if header.starts_with(b"\x7fELF") {
            let is_native = header[18..] == self.own_header[18..];
            return if is_native && !file.starts_with("usr/lib/debug") { self.adjust_elf(&staged) } else { Ok(()) };
        }
        let is_linker_script = header.starts_with(b"/* GNU ld script");
        if !is_linker_script && !header.starts_with(b"#!") {
            return Ok(());
        }
        let Ok(text) = fs::read_to_string(&staged) else { return Ok(()) };
        let adjusted = match text.strip_prefix("#!").map(str::trim_start) {
            Some(script) => {
                let (interpreter, rest) = script.split_at(script.find([' ', '\n']).unwrap_or(script.len()));
                format!("#!{}{rest}", self.private_or_hosts(interpreter))
            }
            None => text.split(' ').map(|word| self.private_or_hosts(word)).collect::<Vec<_>>().join(" "),
        };
        if adjusted != text {
            fs::write(&staged, adjusted)?;
        }
        Ok(())
    }

    /// A link may lead to a package in the root or to one on the host, as `libfoo.so` does to `libfoo.so.1`.
    fn adjust_link(&self, file: &Path) -> Result<()> {
        let link = self.staging.join(file);
        let mut target = Path::new("/").join(file);
        target.pop();
        for part in &fs::read_link(&link)? {
            if part == ".." {
                target.pop();
            } else {
                target.push(part);
            }
        }
        fs::remove_file(&link)?;
        Ok(symlink(self.private(&target).unwrap_or(target), link)?)
    }

    /// Gives the file a RUNPATH if it needs libraries from the root. Unlike `LD_LIBRARY_PATH`, that does not reach
    /// the programs that it starts, and a test can still override it.
    fn adjust_elf(&self, file: &Path) -> Result<()> {
        let patchelf = |arguments: &[&str]| Command::new(self.patchelf).args(arguments).arg(file).stdout_text();
        // This fails on static programs and object files, which need nothing.
        let Ok(needed) = patchelf(&["--print-needed"]) else { return Ok(()) };
        let old = patchelf(&["--print-rpath"]).unwrap_or_default();
        let system = [library_dir(Path::new("/")), "/usr/lib".into()];
        let own = old.trim().split(':').filter(|dir| !dir.is_empty());
        let has_needed = |dir: &Path| needed.lines().any(|library| self.private(&dir.join(library)).is_some());

        let searched = own.clone().map(Path::new).chain(system.iter().map(PathBuf::as_path));
        let added = searched.filter(|dir| has_needed(dir)).map(|dir| inside(self.root, dir).display().to_string());
        let mut dirs: Vec<String> = added.collect();
        if !dirs.is_empty() {
            dirs.extend(own.map(str::to_owned));
            patchelf(&["--set-rpath", &dirs.join(":")])?;
        }
        Ok(())
    }
}

/// The first bytes of a file, padded with zeros.
fn header(file: &Path) -> Result<Header> {
    let mut bytes = Vec::new();
    fs::File::open(file)?.take(size_of::<Header>() as u64).read_to_end(&mut bytes)?;
    Ok(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
}
