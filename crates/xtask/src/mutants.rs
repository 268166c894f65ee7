// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `cargo xtask mutants`: do the unit tests of `efa-core` notice when its queues or formats are broken?

use std::fs;

use anyhow::{Context, Result, ensure};
use testbed::{CommandExt, artefacts, cache, cargo};

const VERSION: &str = "26.0.0";
const REQUIRED_PERCENT: usize = 95;

/// The arguments of `cargo xtask mutants`.
#[derive(clap::Args)]
pub struct Args {
    /// For cargo-mutants, such as `--jobs=2` or `--file=crates/efa-core/src/queue/send.rs`
    #[arg(last = true)]
    options: Vec<String>,
}

/// Runs cargo-mutants, and fails if the tests catch too few of the mutants.
pub fn run(args: &Args) -> Result<()> {
    let tool = cache::entry(&format!("cargo-mutants-{VERSION}"), |prefix| {
        cargo()
            .args(["install", "--locked", "--debug", "--root"])
            .arg(prefix)
            .arg(format!("cargo-mutants@{VERSION}"))
            .run()
    })?;
    let output = artefacts::target_dir();
    // cargo-mutants fails if even one mutant survives, so our verdict comes from its lists.
    let status = std::process::Command::new(tool.join("bin/cargo-mutants"))
        .current_dir(testbed::root())
        .args(["mutants", "--package=efa-core", "--output"])
        .arg(&output)
        .args(&args.options)
        // A failure is all that matters here, not its smallest example.
        .env("PROPTEST_MAX_SHRINK_ITERS", "0")
        .env("CARGO_PROFILE_DEV_DEBUG", "0")
        .status()?;
    ensure!(matches!(status.code(), Some(0 | 2 | 3)), "cargo-mutants failed: {status}");

    let count = |list: &str| -> Result<usize> {
        let path = output.join("mutants.out").join(list);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(text.lines().count())
    };
    let (caught, hung, missed) = (count("caught.txt")?, count("timeout.txt")?, count("missed.txt")?);
    let viable = caught + hung + missed;
    println!("{} of {viable} viable mutants caught, {hung} of them by hanging a test", caught + hung);
    ensure!(100 * (caught + hung) >= REQUIRED_PERCENT * viable, "fewer than {REQUIRED_PERCENT}% were caught");
    Ok(())
}
