// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Measures this provider beside rdma-core's. `docs/performance.md` gives the method.
//!
//! The C programs in `crates/xtask/bench/c` do the work and answer one request a line. This module
//! starts them under `efa-sim`, alternates between the [`Contender`]s, and turns the answers into tables.
//! `sections.rs` says how to add a measurement, and `contender.rs` how to add a column.

#![forbid(unsafe_code)]

mod callgrind;
mod cases;
mod chart;
pub mod command;
mod contender;
pub mod guard;
mod page;
mod report;
mod section;
mod sections;
mod statistics;
mod summary;
#[cfg(test)]
mod tests;
mod timing;
mod worker;

use std::path::PathBuf;

use anyhow::Result;
use testbed::{CProgram, RdmaCore};

pub use contender::Contender;
pub use report::{Finding, Report, Table};
pub use section::Section;
pub use sections::{ON_REQUEST, SECTIONS};

/// One run of the benchmark.
pub struct Bench {
    /// The libibverbs that the providers run under.
    pub rdma: RdmaCore,
    /// Whether to take few samples.
    pub quick: bool,
    filters: Vec<String>,
    /// The library of [`Contender::Other`].
    other_library: Option<PathBuf>,
    verbs_program: PathBuf,
}

impl Bench {
    /// Builds the C program. Given `filters`, only cases whose names contain one of them will run.
    pub fn new(quick: bool, filters: &[String]) -> Result<Self> {
        let rdma = RdmaCore::latest()?;
        let verbs_program = measuring_program("bench-verbs").sources_in("crates/xtask/bench/c/verbs")?.build(&rdma)?;
        Ok(Self { rdma, quick, filters: filters.to_vec(), other_library: None, verbs_program })
    }

    /// Whether the filters let the case called `name` run.
    fn selects(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }
}

/// A C program that has the tests' fixture and `measure.h`.
fn measuring_program(name: &str) -> CProgram {
    CProgram::new(name).rig().include("crates/xtask/bench/c").source("crates/xtask/bench/c/measure.c")
}
