// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Shows that the safe layers cannot misuse the unsafe ones, by compiling attempts to.
//!
//! The provider is a `cdylib`, so no other crate can name its items. Instead, each file in `compile_fail/` becomes a
//! module of `verbs` in a copy of the source. A line that ends in `// error E0133` must be refused with that code, or
//! with none if the comment has none. With those lines left out the file must compile, which shows that they are
//! refused for what they do.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

const MARK: &str = "// error";

/// A checkout whose `src` is a copy, and whose other files are links.
struct Copy(PathBuf);

/// A compiler error: its file and line, and its code.
type Refusal = (String, usize, String);

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let (from, to) = entry.map(|entry| (entry.path(), to.join(entry.file_name())))?;
        if from.is_dir() { copy_tree(&from, &to) } else { fs::write(&to, fs::read(&from)?) }?;
    }
    Ok(())
}

impl Copy {
    fn new() -> io::Result<Self> {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compile-fail/checkout");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        copy_tree(&root().join("src"), &folder.join("src"))?;
        for name in ["Cargo.toml", "Cargo.lock", "build.rs", "libefa.map", "crates"] {
            symlink(root().join(name), folder.join(name))?;
        }
        Ok(Self(folder))
    }

    fn edit(&self, file: &str, change: impl FnOnce(String) -> String) -> io::Result<()> {
        let path = self.0.join(file);
        fs::write(&path, change(fs::read_to_string(&path)?))
    }

    /// What `cargo check` printed, if it failed.
    fn errors(&self) -> io::Result<Option<String>> {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["check", "--lib", "--package=libefa", "--locked", "--message-format=short", "--color=never"]);
        let output = cargo.arg("--target-dir=../target").current_dir(&self.0).output()?;
        Ok((!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned()))
    }
}

/// Reads a line such as `src/verbs/case.rs:12:5: error[E0133]: ...`.
fn refusal(message: &str) -> Option<Refusal> {
    let (place, rest) = message.split_once(": error")?;
    let [file, line, _column] = place.split(':').collect::<Vec<_>>()[..] else { return None };
    let code = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')).map_or("", |(code, _)| code);
    Some((file.to_owned(), line.parse().ok()?, code.to_owned()))
}

/// Adds the cases to `copy`, and returns the refusals that they expect.
fn add_cases(copy: &Copy) -> io::Result<BTreeSet<Refusal>> {
    let mut expected = BTreeSet::new();
    for entry in fs::read_dir(root().join("tests/compile_fail"))? {
        let case = entry?.path();
        let module = format!("case_{}", case.file_stem().unwrap().to_string_lossy());
        let (file, text) = (format!("src/verbs/{module}.rs"), fs::read_to_string(&case)?);
        for (index, line) in text.lines().enumerate() {
            expected.extend(line.split_once(MARK).map(|(_, code)| (file.clone(), index + 1, code.trim().to_owned())));
        }
        fs::write(copy.0.join(file), text)?;
        copy.edit("src/verbs/mod.rs", |text| format!("{text}\n#[allow(unused)]\nmod {module};\n"))?;
    }
    Ok(expected)
}

/// An error in one of the compiler's passes hides those of later ones, so refused lines are taken out until none is left.
fn check_misuse(copy: &Copy) -> io::Result<()> {
    let mut expected = add_cases(copy)?;
    assert!(!expected.is_empty());
    while let Some(errors) = copy.errors()? {
        let refusals: BTreeSet<_> = errors.lines().filter_map(refusal).collect();
        assert!(!refusals.is_empty() && refusals.is_subset(&expected), "an error is not an expected one:\n{errors}");
        for refused @ (file, number, _) in &refusals {
            expected.remove(refused);
            copy.edit(file, |text| {
                let mut lines: Vec<_> = text.lines().collect();
                lines[number - 1] = "";
                lines.join("\n")
            })?;
        }
    }
    assert!(expected.is_empty(), "these lines compile: {expected:?}");
    Ok(())
}

fn check_outgrown_tables(copy: &Copy) -> io::Result<()> {
    const FILE: &str = "src/loader/release.rs";
    for (old, new, message) in [
        ("later_qp_ops: 2", "later_qp_ops: 3", "verbs_qp has outgrown QP_TAIL_WORDS"),
        ("UnimportPd,", "UnimportPd, Unlisted,", "Op must list every member"),
    ] {
        let original = fs::read_to_string(root().join(FILE))?;
        copy.edit(FILE, |_| original.replacen(old, new, 1))?;
        let errors = copy.errors()?.unwrap_or_default();
        assert!(errors.contains(message), "with `{new}`:\n{errors}");
    }
    Ok(())
}

/// Both parts are one test, because they share the copy and its compiled dependencies.
#[test]
fn misuse_and_outgrown_tables_do_not_compile() -> io::Result<()> {
    let copy = Copy::new()?;
    check_misuse(&copy)?;
    check_outgrown_tables(&copy)
}
