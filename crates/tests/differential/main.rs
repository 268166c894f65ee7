// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Evidence that the provider equals the C one, and survives what that does not.
//!
//! Each module builds and runs C programs from `c/`, which use only the public API and play the
//! NIC themselves. `docs/differential.md` describes the methods.

mod commands;
mod compare;
mod interleaving;
mod ordering;
mod runner;
mod survive;
mod threads;

use std::process::ExitCode;
use std::time::Duration;

use testbed::CProgram;

use crate::runner::{Figures, Runner};

/// Enough time for one short run on a loaded machine.
const TIME_LIMIT: Duration = Duration::from_secs(300);

fn main() -> ExitCode {
    testbed::exit_code(commands::run())
}

fn source(name: &str) -> String {
    format!("crates/tests/differential/c/{name}")
}

/// Returns a C program that has the harness, the puppet and random numbers.
fn program(name: &str) -> CProgram {
    CProgram::new(name).puppet().include(source("common")).source(source("common/random.c"))
}

/// Returns a program that also intercepts the libraries' kernel commands and mappings.
fn tapped_program(name: &str) -> CProgram {
    program(name).source(source("common/tap.c")).library("-rdynamic").library("-ldl")
}
