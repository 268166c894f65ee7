// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the provider does to the process that it lives in, beside the C provider of the same release.

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::Arguments;
use testbed::{CProgram, Provider, RdmaCore};
use tests::Suite;

/// Describes a program of cases that is made of these files of `c/`.
fn program(name: &str, files: &[&str]) -> CProgram {
    let base = CProgram::new(name).cases().rig().flag("-O0").flag("-fexceptions").library("-ldl");
    files.iter().fold(base, |program, file| program.source(format!("crates/tests/process/c/{file}.c")))
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let Some(rdma) = testbed::or_skip("the process's view", RdmaCore::latest())? else { return Ok(ExitCode::SUCCESS) };
    let mut trials = Vec::new();
    // Each file is a program of its own, because some replace functions of the C library.
    for file in ["cancel", "fork", "null"] {
        let suite = Suite::build(&rdma, program(file, &[file]))?;
        for provider in Provider::BOTH {
            trials.extend(suite.trials(provider, &provider.to_string())?);
        }
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}
