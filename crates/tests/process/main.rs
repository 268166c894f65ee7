// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the provider does to the process that it lives in, beside the C provider of the same release.

mod cost;
mod footprint;
mod loading;
mod programs;
mod settings;
mod verbs;

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::Arguments;
use testbed::{RdmaCore, or_skip};

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let Some(rdma) = or_skip("the process's view", RdmaCore::latest())? else { return Ok(ExitCode::SUCCESS) };
    let trials = [cost::trials(&rdma), verbs::trials(&rdma), loading::trials(&rdma), settings::trials(&rdma)?];
    Ok(libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit_code())
}
