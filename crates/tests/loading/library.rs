// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The file `libefa.so`, as the dynamic loader sees it.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use testbed::{CommandExt, Provider, RdmaCore, artefacts, debian, or_skip};

fn readelf(option: &str, library: &Path) -> Result<String> {
    debian::ensure_program("readelf", "binutils")?;
    Command::new("readelf").env("LC_ALL", "C").args(["--wide", option]).arg(library).stdout_text()
}

/// The type, binding, visibility and versioned name of each symbol that the library defines.
fn exports(library: &Path) -> Result<BTreeSet<String>> {
    Ok(readelf("--dyn-syms", library)?
        .lines()
        .filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, _, kind, binding @ ("GLOBAL" | "WEAK" | "UNIQUE"), visibility, section, name]
                if section != "UND" =>
            {
                Some(format!("{kind} {binding} {visibility} {name}"))
            }
            _ => None,
        })
        .collect())
}

/// Each version that the library defines, followed by its parent.
fn version_chain(library: &Path) -> Result<Vec<String>> {
    Ok(readelf("--version-info", library)?
        .lines()
        .skip_while(|line| !line.starts_with("Version definition"))
        .take_while(|line| !line.is_empty())
        .filter(|line| line.contains("Name:") || line.contains("Parent"))
        .filter_map(|line| Some(line.split_once(": ")?.1.to_owned()))
        .collect())
}

/// The values of the dynamic entries with this tag.
fn dynamic(tag: &str, library: &Path) -> Result<BTreeSet<String>> {
    Ok(readelf("--dynamic", library)?
        .lines()
        .filter(|line| line.contains(&format!("({tag})")))
        .filter_map(|line| Some(line.split(['[', ']']).nth(1)?.to_owned()))
        .collect())
}

#[test]
fn exports_versions_and_soname_equal_the_stock_librarys() -> Result<()> {
    let Some(rdma) = or_skip("the comparison with the stock library", RdmaCore::latest())? else {
        return Ok(());
    };
    let (stock, ours) = (Provider::Stock.path(&rdma)?, Provider::Ours.path(&rdma)?);

    assert_eq!(exports(&ours)?, exports(&stock)?);
    assert_eq!(exports(&ours)?.iter().filter(|s| s.starts_with("FUNC")).count(), 13);
    assert_eq!(version_chain(&ours)?, version_chain(&stock)?);
    assert_eq!(version_chain(&ours)?.last().map(String::as_str), Some("Parent 1: EFA_1.6"));
    assert_eq!(dynamic("SONAME", &ours)?, dynamic("SONAME", &stock)?);
    assert_eq!(Vec::from_iter(dynamic("SONAME", &ours)?), ["libefa.so.1"]);
    Ok(())
}

#[test]
fn needs_only_libibverbs_and_the_c_library() -> Result<()> {
    let ours = artefacts::provider()?;
    let mut needed = dynamic("NEEDED", &ours)?;
    // Before glibc 2.34 these were files of their own.
    needed.retain(|name| name != "libdl.so.2" && name != "libpthread.so.0");

    assert_eq!(Vec::from_iter(needed), ["libc.so.6", "libibverbs.so.1"]);
    assert!(!readelf("--version-info", &ours)?.contains("IBVERBS_PRIVATE"));
    Ok(())
}
