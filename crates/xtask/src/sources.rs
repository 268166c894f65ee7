// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The checkout's source files, and the rules that they all keep.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use testbed::artefacts;
use walkdir::WalkDir;

const SOURCE_EXTENSIONS: [&str; 7] = ["c", "cmake", "h", "map", "py", "rs", "sh"];
/// A licence tag may follow a `#!` line and the opening of a comment.
const TAG_LINES: usize = 3;

/// A text file of the checkout.
pub struct File {
    /// Its full path.
    pub path: PathBuf,
    text: String,
}

/// Reads the text files under `root`, except for what was built or vendored. A tarball has no git to list them.
pub fn read(root: &Path) -> Result<Vec<File>> {
    let target_dir = artefacts::target_dir();
    let is_generated = |path: &Path| {
        path == target_dir
            || ["target", ".git", "vendor"].iter().any(|name| path == root.join(name))
            || ["CMakeCache.txt", "CACHEDIR.TAG", "pyvenv.cfg"].iter().any(|mark| path.join(mark).exists())
    };
    let mut files = Vec::new();
    let walk = WalkDir::new(root).min_depth(1).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| !is_generated(entry.path())) {
        let entry = entry?;
        if entry.file_type().is_file() {
            let text = String::from_utf8(fs::read(entry.path())?);
            files.extend(text.map(|text| File { path: entry.into_path(), text }));
        }
    }
    Ok(files)
}

/// Checks that every source file under `root` has a licence tag, that no package borrows another's Rust, and that every
/// public item outside the tests has a comment.
pub fn check(root: &Path) -> Result<()> {
    let mut sources = read(root)?;
    sources.retain(File::is_source);
    ensure!(!sources.is_empty(), "found no source file under {}", root.display());
    let mut faults = Vec::new();
    for file in &sources {
        let name = file.path.strip_prefix(root)?.display();
        if !file.text.lines().take(TAG_LINES).any(|line| line.contains("SPDX-License-Identifier: ")) {
            faults.push(format!("{name} does not start with an SPDX-License-Identifier tag"));
        }
        faults.extend(file.borrowed().map(|other| format!("{name} borrows {other} from another package")));
        if !file.path.strip_prefix(root)?.iter().any(|part| part == "tests") {
            faults.extend(file.undocumented().map(|line| format!("{name}:{line} is public, and has no doc comment")));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

impl File {
    /// Tells whether this is a script for `sh` or `bash`.
    pub fn is_shell_script(&self) -> bool {
        let interpreter = self.text.strip_prefix("#!").and_then(|rest| rest.lines().next()).unwrap_or_default();
        self.has_extension("sh") || interpreter.split(['/', ' ']).any(|word| word == "sh" || word == "bash")
    }

    fn has_extension(&self, extension: &str) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        // A template counts as what is made from it.
        name.trim_end_matches(".in").ends_with(&format!(".{extension}"))
    }

    fn is_source(&self) -> bool {
        SOURCE_EXTENSIONS.iter().any(|extension| self.has_extension(extension))
            || self.path.ends_with("CMakeLists.txt")
            || self.text.starts_with("#!/")
    }

    /// Lists the lines of the public functions and types that have no doc comment. rustc's own lint sees only those that
    /// another crate can name, and the provider and the commands have none.
    fn undocumented(&self) -> impl Iterator<Item = usize> {
        let (mut documented, mut in_attribute) = (false, false);
        let lines = self.text.lines().map(str::trim_start).filter(|_| self.has_extension("rs"));
        (1..).zip(lines).filter_map(move |(number, line)| {
            let mut words =
                line.split(' ').skip(1).skip_while(|word| ["const", "unsafe", "extern", "\"C\""].contains(word));
            let is_item = words.next().is_some_and(|word| ["fn", "struct", "enum", "trait", "type"].contains(&word));
            let is_fault = line.starts_with("pub ") && is_item && !documented;
            // A comment still counts after the attributes that follow it, which may take several lines.
            in_attribute |= line.starts_with("#[");
            let is_comment = ["///", "#[doc", "$(#[$"].iter().any(|start| line.starts_with(start));
            documented = is_comment || (documented && in_attribute);
            in_attribute &= !line.ends_with(']');
            is_fault.then_some(number)
        })
    }

    /// Lists the Rust files of other packages that this one names in a `path` attribute or in `include!`.
    fn borrowed(&self) -> impl Iterator<Item = &str> {
        let names_a_file = |line: &&str| {
            let line = line.trim_start();
            line.starts_with("include!") || (line.starts_with("#[") && line.replace(' ', "").contains("path="))
        };
        let lines = self.text.lines().filter(|_| self.has_extension("rs")).filter(names_a_file);
        let names = lines.flat_map(|line| line.split('"')).filter(|word| word.ends_with(".rs"));
        names.filter(|name| package_of(&self.path.with_file_name(name)) != package_of(&self.path))
    }
}

fn package_of(file: &Path) -> Option<PathBuf> {
    file.canonicalize().ok()?.ancestors().find(|dir| dir.join("Cargo.toml").exists()).map(Path::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TAG: &str = "// SPDX-License-Identifier: BSD-2-Clause\n";

    /// Checks a workspace of two packages, to which `file` is added.
    fn check_with(file: &str, text: &str) -> Result<()> {
        let root = tempfile::tempdir()?;
        fs::create_dir(root.path().join("inner"))?;
        let usual = [("Cargo.toml", ""), ("outer.rs", TAG), ("inner/Cargo.toml", ""), ("inner/own.rs", TAG)];
        for (name, text) in usual.into_iter().chain([(file, text)]) {
            fs::write(root.path().join(name), text)?;
        }
        check(root.path())
    }

    #[test]
    fn a_source_without_a_tag_is_named() {
        for (file, text) in [("new.c", "int x;\n"), ("run", "#!/bin/sh\n"), ("config.cmake.in", "")] {
            let error = check_with(file, text).unwrap_err().to_string();
            assert_eq!(error, format!("{file} does not start with an SPDX-License-Identifier tag"));
        }
        check_with("notes.md", "").unwrap();
    }

    #[test]
    fn a_public_item_without_a_comment_is_named() {
        let documented = format!("{TAG}/// It is first.\n#[inline]\npub fn first() {{}}\n");
        check_with("new.rs", &documented).unwrap();
        let error = check_with("new.rs", &format!("{documented}pub const unsafe fn second() {{}}\n")).unwrap_err();
        assert_eq!(error.to_string(), "new.rs:5 is public, and has no doc comment");
    }

    #[test]
    fn a_path_may_not_leave_its_package() {
        for line in [r#"#[path = "FILE"]"#, r#"#[cfg_attr(test, path="FILE")]"#, r#"include!("FILE");"#] {
            let naming = |file| check_with("inner/lib.rs", &format!("{TAG}{}\n", line.replace("FILE", file)));

            naming("own.rs").unwrap();
            let error = naming("../outer.rs").unwrap_err().to_string();
            assert_eq!(error, "inner/lib.rs borrows ../outer.rs from another package");
        }
    }
}
