// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The command line of a subject that has a long run besides its tests.

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::Arguments;
use testbed::{artefacts, or_skip};

use crate::trial;

/// A test's name and its work.
type ShortRun = (&'static str, fn() -> Result<()>);

/// Returns the arguments after `--long`, which `cargo xtask` puts first, and brings the release build up to date.
pub fn long_run<Args: clap::Parser>() -> Result<Option<Args>> {
    if env::args_os().nth(1).is_none_or(|first| first != "--long") {
        return Ok(None);
    }
    let args = Args::parse_from(env::args_os().skip(1));
    artefacts::build()?;
    Ok(Some(args))
}

/// Runs those of `tests` that the usual arguments of `cargo test` choose.
pub fn short_runs(tests: &[ShortRun]) -> ExitCode {
    let trials = tests.iter().map(|&(name, work)| trial(name.into(), move || or_skip(name, work()).map(drop)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
