// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the tests of `efa-sim` share.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use testbed::{CProgram, RdmaCore, artefacts, describe, or_skip, time_limited};

/// How long any one command may take, on a loaded machine.
pub const LIMIT: Duration = Duration::from_secs(120);

/// `efa-sim` with these arguments.
pub fn efa_sim(arguments: &[&str]) -> Result<Command> {
    let mut command = time_limited(artefacts::efa_sim()?, LIMIT);
    command.args(arguments).env_remove("LD_LIBRARY_PATH");
    Ok(command)
}

/// The program that holds the C cases, ready to build.
pub fn cases_program() -> Result<CProgram> {
    CProgram::new("device-cases").cases().rig().tap().sources_in("crates/tests/sim/c")
}

/// Gives `test` rdma-core 65 and the program that holds the C cases.
pub fn with_cases(test: impl FnOnce(&RdmaCore, PathBuf) -> Result<()>) -> Result<()> {
    match or_skip("the device's cases", RdmaCore::latest())? {
        Some(rdma) => test(&rdma, cases_program()?.build(&rdma)?),
        None => Ok(()),
    }
}

/// Runs a command that must exit with `status`, and print `expected` on standard error.
pub fn assert_fails(command: &mut Command, status: i32, expected: &str) -> Result<()> {
    let output = command.output()?;
    let as_expected =
        output.status.code() == Some(status) && String::from_utf8_lossy(&output.stderr).contains(expected);
    ensure!(as_expected, "expected {status} and {expected:?} from {command:?}, but got {}", describe(&output));
    Ok(())
}

/// Sends SIGTERM. A minimal system has no `kill` program.
pub fn terminate(child: &Child) -> Result<()> {
    Ok(kill_process(Pid::from_child(child), Signal::TERM)?)
}

/// Starts a command, and waits for its first line of output, which must be `line`.
pub fn start_until(command: &mut Command, line: &str) -> Result<Child> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut printed = vec![0; line.len() + 1];
    child.stdout.as_mut().context("no output")?.read_exact(&mut printed).with_context(|| format!("{command:?}"))?;
    ensure!(printed == format!("{line}\n").as_bytes(), "{command:?} printed {printed:?}");
    Ok(child)
}
