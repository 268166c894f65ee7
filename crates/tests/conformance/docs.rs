// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The tables in `docs/conformance.md` agree with the suite.

use std::fs;

use anyhow::Result;
use testbed::root;

/// The `file::case` name and the tags of each case, for any release of rdma-core.
fn cases() -> Result<Vec<(String, String)>> {
    let mut cases = Vec::new();
    let suite = fs::read_dir(root().join("crates/tests/conformance/c"))?;
    for entry in suite.chain(fs::read_dir(root().join("crates/tests/interleavings/c"))?) {
        let path = entry?.path();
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
    let is_of_the_suite = |quoted: &&str| {
        let file = quoted.split_inclusive("::").next().unwrap_or_default();
        file.ends_with("::") && cases.iter().any(|(name, _)| name.starts_with(file))
    };
    let named: Vec<&str> = page.split('`').filter(is_of_the_suite).collect();

    assert!(!named.is_empty());
    for quoted in named {
        assert!(quoted.ends_with("::") || cases.iter().any(|(name, _)| name == quoted), "{quoted}");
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
