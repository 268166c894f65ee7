// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The tables in `docs/conformance.md` agree with the suite.

use std::fs;

use anyhow::Result;
use testbed::{files_in, root};

/// The `file::case` name and the tags of each case, for any release of rdma-core.
fn cases() -> Result<Vec<(String, String)>> {
    let mut cases = Vec::new();
    let folders = ["conformance/c", "conformance/c/by_release", "interleavings/c", "process/c"];
    let files = folders.map(|folder| files_in(&root().join("crates/tests").join(folder), "c"));
    for path in files.into_iter().collect::<Result<Vec<_>>>()?.concat() {
        let file = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        for rest in fs::read_to_string(&path)?.split("CASE(").skip(1) {
            let head = rest.split(')').next().unwrap_or_default();
            let (name, tags) = head.split_once(',').unwrap_or((head, ""));
            cases.push((format!("{file}::{name}"), tags.to_owned()));
        }
    }
    Ok(cases)
}

fn page() -> Result<String> {
    Ok(fs::read_to_string(root().join("docs/conformance.md"))?)
}

#[test]
fn every_case_that_the_page_names_exists() -> Result<()> {
    let (cases, page) = (cases()?, page()?);
    let named: Vec<&str> = page.split('`').skip(1).step_by(2).filter(|quoted| quoted.contains("::")).collect();

    assert!(!named.is_empty());
    for quoted in named {
        assert!(cases.iter().any(|(name, _)| name == quoted), "no case is named {quoted}");
    }
    Ok(())
}

#[test]
fn every_case_that_c_fails_is_listed_as_a_difference() -> Result<()> {
    let page = page()?;
    let (_, differences) = page.split_once("## Deliberate differences").expect("the heading");
    let mut failed = cases()?;
    failed.retain(|(_, tags)| tags.contains("stock=") && !tags.contains("stock=undefined"));

    assert!(!failed.is_empty());
    for (name, _) in failed {
        assert!(differences.contains(&format!("`{name}`")), "{name}");
    }
    Ok(())
}
