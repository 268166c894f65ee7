// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The classic mistakes, with no option given. Each file in `gallery` has a `mistake`, whose tag is what
//! must be printed about it, and a `twin` that does the same job rightly.

use std::process::Command;

use anyhow::{Result, ensure};
use testbed::{CProgram, CommandExt, Provider, RdmaCore, Sim, describe, or_skip};

const RUNS: usize = 20;

/// Runs each case with this name `RUNS` times, on either provider in turn. All but `misses` must be `right`.
fn run_all(case: &str, misses: usize, right: fn(&str, bool, &str) -> bool) -> Result<()> {
    let Some(rdma) = or_skip("the gallery", RdmaCore::latest())? else { return Ok(()) };
    let program = CProgram::new("gallery").cases().rig().source("crates/tests/sim/c/support.c");
    let program = program.sources_in("crates/tests/sim/gallery")?.build(&rdma)?;
    let list = Command::new(&program).arg("--list").stdout_text()?;
    let cases = list.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| name.ends_with(case));
    ensure!(2 * cases.clone().count() == list.lines().count(), "each mistake needs a twin:\n{list}");
    let mut failures = Vec::new();
    for (name, tag) in cases {
        let mut wrong = Vec::new();
        for provider in Provider::BOTH.into_iter().cycle().take(RUNS) {
            let output = Sim::new(&rdma, provider).command(&program)?.arg(name).output()?;
            if !right(tag, output.status.success(), &String::from_utf8_lossy(&output.stderr)) {
                wrong.push(describe(&output));
            }
        }
        if wrong.len() > misses {
            failures.push(format!("{name} went wrong in {} of {RUNS} runs, first with {}", wrong.len(), wrong[0]));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

#[test]
fn each_mistake_fails_or_is_named() -> Result<()> {
    run_all("::mistake", 1, |tag, _, said| said.contains(tag))
}

#[test]
fn no_twin_fails_or_is_named() -> Result<()> {
    run_all("::twin", 0, |_, succeeded, said| succeeded && said.is_empty())
}
