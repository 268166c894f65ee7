// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! C cases: this folder's on both providers, and the conformance suite on a vendor's build.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use testbed::rebuilt::VENDORS_ABI;
use testbed::{CProgram, CommandExt, Provider, RdmaCore, artefacts, root};
use tests::Suite;

/// Runs every case, and returns their number.
fn run_all(suite: &Suite, provider: Provider) -> Result<usize> {
    let cases = suite.cases(provider)?;
    let failures = cases.iter().filter_map(|case| Some(format!("{case}: {:#}", case.run(suite, provider).err()?)));
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "on the {provider} provider:\n{}", failures.join("\n"));
    Ok(cases.len())
}

fn program(file: &str) -> CProgram {
    CProgram::new(file).cases().rig().source(format!("crates/tests/loading/c/{file}.c")).flag("-O0").library("-ldl")
}

fn run_on_both(program: CProgram, runs: usize) -> Result<()> {
    let suite = Suite::build(&RdmaCore::latest()?, program)?;
    for provider in Provider::BOTH {
        assert_eq!(run_all(&suite, provider)?, runs);
    }
    Ok(())
}

#[test]
fn the_manuals_counter_example_does_not_stall() -> Result<()> {
    let page = fs::read_to_string(root().join("man/efadv_create_comp_cntr.3"))?;
    let example = page.rsplit_once(".EX\n").and_then(|(_, rest)| rest.split_once(".EE\n")).context("no example")?.0;
    let header = artefacts::generated_file("example.h", &example.replace("\\&", "").replace("\\-", "-"))?;
    run_on_both(program("manual").include(header.parent().context("no folder")?), 1)
}

#[test]
fn the_conformance_suite_passes_on_a_vendors_build() -> Result<()> {
    // With the original's headers, the suite's objects need not be compiled again.
    let mut rdma = RdmaCore::conda(RdmaCore::LATEST)?;
    rdma.lib_dir = rdma.with_abi(VENDORS_ABI)?.lib_dir;
    let suite = Suite::with_stock_header(&rdma)?;

    let libraries = Command::new("ldd").arg(suite.program()).env_remove("LD_LIBRARY_PATH").stdout_text()?;
    let libibverbs = libraries.lines().find(|line| line.contains("libibverbs.so.1")).context("no libibverbs")?;
    assert!(libibverbs.contains(rdma.lib_dir.to_str().unwrap()), "{libibverbs}");
    assert_eq!(rdma.abi()?, VENDORS_ABI);
    assert!(run_all(&suite, Provider::Ours)? > 300);
    Ok(())
}
