// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Running other programs.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Output};
use std::time::Duration;
use std::{env, iter};

use anyhow::{Context, Result, ensure};

/// The exit status with which `timeout` reports that the limit was reached.
const TIMED_OUT: i32 = 124;

/// Ways to run a command for which any exit status but 0 is an error.
pub trait CommandExt {
    /// Runs the command, which shares this process's standard streams.
    fn run(&mut self) -> Result<()>;

    /// Returns the standard output. An error shows the command and all that it printed.
    fn stdout_text(&mut self) -> Result<String>;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run {}", words(self)))?;
        ensure!(status.success(), "{}: {status}", words(self));
        Ok(())
    }

    fn stdout_text(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot run {}", words(self)))?;
        ensure!(output.status.success(), "{}: {}", words(self), describe(&output));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Spells out a command for a message. Its environment is left out, since that would bury the rest.
fn words(command: &Command) -> String {
    let words = iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Describes how a program ended and what it printed, for a failure message.
pub fn describe(output: &Output) -> String {
    let ending = match output.status.code() {
        Some(TIMED_OUT) => "time limit reached".to_owned(),
        _ => output.status.to_string(),
    };
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    format!("{ending}\n{stdout}{stderr}")
}

/// Tells the user about slow work. Unlike `eprintln!`, this is not hidden by the test harness.
pub fn progress(line: &str) {
    // Nothing can be done about a closed standard error.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Prints the error, if there is one, and returns the status with which `main` should end.
pub fn exit_code(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns a command for `program` that is ended, with all its children, after `limit`.
pub fn time_limited(program: impl AsRef<OsStr>, limit: Duration) -> Command {
    let mut command = Command::new("timeout");
    command.arg("--kill-after=5").arg(limit.as_secs_f64().to_string()).arg(program);
    command
}

/// Returns a command for the cargo that built this program, set to run in the top folder of the checkout.
pub fn cargo() -> Command {
    cargo_at(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

pub(crate) fn cargo_at(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(crate::root());
    // Cargo set these for this program. A build script that watches them would run again, and force a rebuild.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// Looks for a program on the `PATH`, passing over folders and files that this user may not use.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let can_run = |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(can_run)
}
