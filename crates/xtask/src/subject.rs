// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Running one subject of `crates/tests`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use anyhow::Result;
use testbed::{CommandExt, cargo};

/// The command that builds and runs `subject`. Further arguments go to the subject's program.
pub fn command(subject: &str) -> Command {
    let mut command = cargo();
    command.args(["test", "--locked", "--package=tests", "--test", subject, "--"]);
    command
}

/// Runs the tests of `subject` whose names contain one of `filters`, or all if there is no filter.
pub fn test(subject: &str, filters: &[&str]) -> Result<()> {
    command(subject).arg("--quiet").args(filters).run()
}

/// Makes the release build, and runs the tests of `subject` that take too long for `cargo xtask test`.
pub fn test_ignored(subject: &str, filter: Option<&str>) -> Result<()> {
    testbed::artefacts::build()?;
    command(subject).args(["--ignored", "--nocapture", "--test-threads=1"]).args(filter).run()
}

/// The arguments of a command that a subject carries out. The subject parses them, `--help` included.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

impl Args {
    /// Runs `subcommand` of `subject`, and returns its exit status.
    pub fn pass_to(&self, subject: &str, subcommand: &str) -> ExitCode {
        match command(subject).args(["--long", subcommand]).args(&self.words).status() {
            Ok(status) => status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)),
            Err(error) => testbed::exit_code(Err(anyhow::Error::new(error).context("cannot run cargo"))),
        }
    }
}
