// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Failed commands, mappings and allocations, and a device that lies.

use anyhow::Result;
use testbed::shape::DATA_PATHS;
use testbed::{CProgram, RdmaCore};
use tests::Figures;

use crate::runner::Runner;

/// Rounds of invented completions and of random sets of absurd replies, on each device.
const ROUNDS: u64 = 20;

/// Fails each command, mapping and allocation of a life cycle in turn.
pub fn failures() -> Result<()> {
    let program = CProgram::new("failures").life().heap().mappings().source("crates/tests/robustness/c/failures.c");
    let runner = Runner::new(&RdmaCore::latest()?, &program)?;
    let mut figures = Figures::default();
    // The two kinds of request id allocate differently.
    for shape in [DATA_PATHS[0], DATA_PATHS[3]] {
        figures.run(runner.command(shape)?.arg(shape.sub_cqs.to_string()))?;
    }
    figures.print();
    Ok(())
}

/// Gives the provider arbitrary CQEs and absurd kernel replies.
pub fn lies() -> Result<()> {
    let runner = Runner::new(&RdmaCore::latest()?, &lies_program()?)?;
    tell_lies(&runner, DATA_PATHS.len())
}

pub fn lies_program() -> Result<CProgram> {
    CProgram::new("lies").puppet().random().mappings().sources_in("crates/tests/robustness/c/lies")
}

/// Runs the program of lies on the first `devices` shapes of `DATA_PATHS`.
pub fn tell_lies(runner: &Runner, devices: usize) -> Result<()> {
    let mut figures = Figures::default();
    for (seed, shape) in (0..).zip(DATA_PATHS).take(devices) {
        let arguments = [seed, shape.sub_cqs.into(), ROUNDS].map(|number| number.to_string());
        figures.run_quietly(runner.command(shape)?.args(arguments))?;
    }
    figures.print();
    Ok(())
}
