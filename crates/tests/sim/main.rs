//! `efa-sim` as its users meet it. The provider is always the C one, which the device was not
//! written to suit.

mod cases;
mod command;
mod profiles;
mod reports;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use testbed::{CProgram, RdmaCore, artefacts, or_skip, time_limited};

/// `efa-sim` with these arguments.
fn efa_sim(arguments: &[&str]) -> Result<Command> {
    let mut command = time_limited(artefacts::efa_sim()?, Duration::from_secs(120));
    command.args(arguments).env_remove("LD_LIBRARY_PATH");
    Ok(command)
}

fn cases_program() -> Result<CProgram> {
    CProgram::new("device-cases").cases().rig().sources_in("crates/tests/sim/c")
}

/// Gives `test` rdma-core 65 and the program that holds the C cases.
fn with_cases(test: impl FnOnce(&RdmaCore, PathBuf) -> Result<()>) -> Result<()> {
    match or_skip("the device's cases", RdmaCore::latest())? {
        Some(rdma) => test(&rdma, cases_program()?.build(&rdma)?),
        None => Ok(()),
    }
}
