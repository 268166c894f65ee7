//! Evidence that the provider equals the C one, and survives what that does not.
//!
//! Each module builds and runs C programs from `c/`, which use only the public API and play the
//! NIC themselves. `docs/differential.md` describes the methods.

mod commands;
mod compare;
mod ordering;
mod runner;
mod survive;
mod threads;

use std::process::ExitCode;
use std::time::Duration;

use testbed::CProgram;

use crate::runner::{Figures, Runner};

/// For one quick run on a loaded machine.
const TIME_LIMIT: Duration = Duration::from_secs(300);

fn main() -> ExitCode {
    testbed::exit_code(commands::run())
}

fn source(name: &str) -> String {
    format!("crates/tests/differential/c/{name}")
}

/// A program with the harness, the puppet and random numbers.
fn program(name: &str) -> CProgram {
    CProgram::new(name).puppet().include(source("common")).source(source("common/random.c"))
}

/// One that also stands between the libraries and the kernel.
fn tapped_program(name: &str) -> CProgram {
    program(name).source(source("common/tap.c")).library("-rdynamic").library("-ldl")
}
