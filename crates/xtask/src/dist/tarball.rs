//! The source tarball: the tracked files, and the crates that they need to build offline.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use testbed::{CommandExt, cargo, root};

use crate::{VERSION, entries};

const TARGETS: [&str; 2] = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"];

const USE_VENDOR: &str = r#"
[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
"#;

/// The folder that the tarball unpacks to.
pub fn top_folder() -> String {
    format!("libefa-rs-{VERSION}")
}

/// Writes the tarball into `out`. The same sources give the same bytes.
pub fn make(out: &Path) -> Result<PathBuf> {
    let staging = tempfile::tempdir()?;
    let tree = staging.path().join(top_folder());
    copy_tracked_files(&tree)?;
    vendor(&tree)?;

    let commit_time = git(&["log", "-1", "--format=%ct"])?;
    let tarball = out.join(format!("{}.tar.gz", top_folder()));
    Command::new("tar")
        .args(["--create", "--use-compress-program=gzip -n", "--sort=name"])
        .args(["--owner=0", "--group=0", "--numeric-owner"])
        .arg("--mode=u+rwX,go=rX")
        .arg(format!("--mtime=@{}", commit_time.trim()))
        .arg("--file")
        .arg(&tarball)
        .arg("--directory")
        .arg(staging.path())
        .arg(top_folder())
        .run()?;
    Ok(tarball)
}

fn git(arguments: &[&str]) -> Result<String> {
    Command::new("git")
        .current_dir(root())
        .args(arguments)
        .stdout_text()
        .context("the tarball is made from a git checkout")
}

fn copy_tracked_files(tree: &Path) -> Result<()> {
    for name in git(&["ls-files", "-z"])?.split_terminator('\0') {
        let copy = tree.join(name);
        copy.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::copy(root().join(name), copy).with_context(|| format!("cannot copy {name}"))?;
    }
    Ok(())
}

fn vendor(tree: &Path) -> Result<()> {
    let vendor = tree.join("vendor");
    cargo()
        .args(["vendor", "--locked", "--versioned-dirs"])
        .args(["--respect-source-config"])
        .arg(&vendor)
        .stdout_text()?;

    let used = crates(&["--workspace", "--edges=normal,build,dev"])?;
    let shipped = crates(&["--edges=normal,no-proc-macro"])?;
    let mut notices = String::new();
    for dir in entries(&vendor)? {
        let name = dir.file_name().unwrap_or_default().to_string_lossy();
        if shipped.contains(&*name) {
            add_notices(&mut notices, &name, &dir)?;
        } else if !used.contains(&*name) {
            hollow_out(&dir)?;
        }
    }
    fs::write(vendor.join("THIRD-PARTY-LICENSES"), notices)?;

    let config = tree.join(".cargo/config.toml");
    Ok(fs::write(&config, fs::read_to_string(&config)? + USE_VENDOR)?)
}

/// The `name-version` of each crate in a dependency tree.
fn crates(selection: &[&str]) -> Result<BTreeSet<String>> {
    let tree = cargo()
        .args(["tree", "--locked", "--all-features", "--prefix=none"])
        .args(TARGETS.map(|target| format!("--target={target}")))
        .args(selection)
        .stdout_text()?;
    let crates = tree.lines().filter_map(|line| {
        let (name, rest) = line.split_once(" v")?;
        Some(format!("{name}-{}", rest.split(' ').next()?))
    });
    Ok(crates.collect())
}

fn add_notices(notices: &mut String, name: &str, dir: &Path) -> Result<()> {
    let manifest = fs::read_to_string(dir.join("Cargo.toml"))?;
    let licence = manifest.lines().find(|line| line.starts_with("license"));
    let licence = licence.with_context(|| format!("{name} names no licence"))?;
    writeln!(notices, "==== {name}: {licence}\n")?;
    for path in entries(dir)? {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let is_notice = ["LICEN", "COPY", "NOTICE"].iter().any(|start| file.to_uppercase().starts_with(start));
        if is_notice && path.is_file() {
            let text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
            writeln!(notices, "---- {file}\n\n{text}")?;
        }
    }
    Ok(())
}

/// Cargo wants the manifest of every crate in the lock file, even those for other systems. Their
/// code would be most of the tarball, and includes prebuilt binaries.
fn hollow_out(dir: &Path) -> Result<()> {
    let manifest = fs::read(dir.join("Cargo.toml"))?;
    let checksums = fs::read_to_string(dir.join(".cargo-checksum.json"))?;
    let package =
        checksums.rsplit_once(r#""package":""#).and_then(|(_, rest)| rest.split('"').next()).unwrap_or_default();
    ensure!(package.len() == 64, "no checksum in {}", dir.display());

    fs::remove_dir_all(dir)?;
    fs::create_dir_all(dir.join("src"))?;
    fs::write(dir.join("src/lib.rs"), "")?;
    fs::write(dir.join("Cargo.toml"), manifest)?;
    let checksums = format!(r#"{{"files":{{}},"package":"{package}"}}"#);
    Ok(fs::write(dir.join(".cargo-checksum.json"), checksums)?)
}
