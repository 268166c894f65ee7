// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! C cases: those for NULL and for cancellation on both providers, and the conformance suite on a vendor's build.

use std::process::Command;

use anyhow::{Context, Result};
use testbed::rebuilt::VENDORS_ABI;
use testbed::{CProgram, CommandExt, Provider, RdmaCore};
use tests::Suite;

/// Runs every case, and returns their number.
fn run_all(suite: &Suite, provider: Provider) -> Result<usize> {
    let cases = suite.cases(provider)?;
    let failures = cases.iter().filter_map(|case| Some(format!("{case}: {:#}", case.run(suite, provider).err()?)));
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "on the {provider} provider:\n{}", failures.join("\n"));
    Ok(cases.len())
}

fn run_on_both(file: &str, flag: &str, runs: usize) -> Result<()> {
    let program = CProgram::new(file).cases().rig().source(format!("crates/tests/loading/c/{file}.c"));
    let suite = Suite::build(&RdmaCore::latest()?, program.flag(flag).library("-ldl"))?;
    for provider in Provider::BOTH {
        assert_eq!(run_all(&suite, provider)?, runs);
    }
    Ok(())
}

#[test]
fn null_is_taken_wherever_c_takes_it() -> Result<()> {
    run_on_both("null", "-O0", 10)
}

#[test]
fn a_thread_may_be_cancelled_in_any_verb() -> Result<()> {
    run_on_both("cancel", "-fexceptions", 9)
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
