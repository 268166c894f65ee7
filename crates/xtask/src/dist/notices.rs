// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The licences of the crates that end up in the shipped binaries.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use testbed::{CommandExt, cargo};

use crate::entries;
use crate::portable::Architecture;

/// What packages call the file.
pub const FILE_NAME: &str = "THIRD-PARTY-LICENSES";

/// Each crate's name and licence, and the texts that it comes with.
pub fn text() -> Result<String> {
    let shipped = crates(&["--edges=normal,no-proc-macro"])?;
    let metadata = cargo()
        .args(["metadata", "--locked", "--all-features", "--format-version=1"])
        .args(Architecture::ALL.map(|architecture| format!("--filter-platform={}", architecture.rust_target())))
        .stdout_text()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut notices = String::new();
    for package in metadata["packages"].as_array().context("cargo metadata lists no packages")? {
        let field = |name| package[name].as_str().with_context(|| format!("{} has no {name}", package["name"]));
        let name = format!("{}-{}", field("name")?, field("version")?);
        let is_ours = package["source"].is_null();
        if shipped.contains(&name) && !is_ours {
            writeln!(notices, "==== {name}: {}\n", field("license")?)?;
            add_texts(&mut notices, &Path::new(field("manifest_path")?).with_file_name(""))?;
        }
    }
    Ok(notices)
}

/// The `name-version` of each crate in the dependency tree that `selection` asks `cargo tree` for.
pub fn crates(selection: &[&str]) -> Result<BTreeSet<String>> {
    let tree = cargo()
        .args(["tree", "--locked", "--all-features", "--prefix=none"])
        .args(Architecture::ALL.map(|architecture| format!("--target={}", architecture.rust_target())))
        .args(selection)
        .stdout_text()?;
    let crates = tree.lines().filter_map(|line| {
        let (name, rest) = line.split_once(" v")?;
        Some(format!("{name}-{}", rest.split(' ').next()?))
    });
    Ok(crates.collect())
}

fn add_texts(notices: &mut String, folder: &Path) -> Result<()> {
    for path in entries(folder)? {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let is_notice = ["LICEN", "COPY", "NOTICE"].iter().any(|start| file.to_uppercase().starts_with(start));
        if is_notice && path.is_file() {
            writeln!(notices, "---- {file}\n\n{}", String::from_utf8_lossy(&fs::read(&path)?))?;
        }
    }
    Ok(())
}
