//! Running other programs.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// The exit status with which `timeout` reports that the limit was reached.
const TIMED_OUT: i32 = 124;

/// Ways to run a command for which any exit status but 0 is an error.
pub trait CommandExt {
    /// Runs with our own standard streams.
    fn run(&mut self) -> Result<()>;

    /// Returns the standard output. An error shows the command and all that it printed.
    fn stdout_text(&mut self) -> Result<String>;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot run {self:?}"))?;
        ensure!(status.success(), "{self:?}: {status}");
        Ok(())
    }

    fn stdout_text(&mut self) -> Result<String> {
        let output = self
            .output()
            .with_context(|| format!("cannot run {self:?}"))?;
        ensure!(output.status.success(), "{self:?}: {}", describe(&output));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// How a program ended and what it printed, for a failure message.
pub fn describe(output: &Output) -> String {
    let ending = match output.status.code() {
        Some(TIMED_OUT) => "time limit reached".to_owned(),
        _ => output.status.to_string(),
    };
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    format!("{ending}\n{stdout}{stderr}")
}

/// A command for `program` that is ended, with all its children, after `limit`.
pub fn time_limited(program: impl AsRef<OsStr>, limit: Duration) -> Command {
    let mut command = Command::new("timeout");
    command
        .arg("--kill-after=5")
        .arg(limit.as_secs_f64().to_string())
        .arg(program);
    command
}

/// Cargo, in the top folder of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(crate::root());
    // Cargo set these for us. Build scripts that watch them would rerun, and force rebuilds.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// Looks for a program on the `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}
