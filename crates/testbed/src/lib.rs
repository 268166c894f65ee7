// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Set-up shared by `cargo xtask` and the tests: gets rdma-core and other packages, compiles C
//! against them, and runs programs under `efa-sim`.
//!
//! ```no_run
//! use testbed::{CProgram, CommandExt, Provider, RdmaCore, Sim};
//!
//! let rdma = RdmaCore::latest()?;
//! let program = CProgram::new("smoke").harness().source("path/from/the/root.c").build(&rdma)?;
//! let output = Sim::new(&rdma, Provider::Ours).command(program)?.arg("a_case").stdout_text()?;
//! # anyhow::Ok(())
//! ```

pub mod aarch64;
pub mod artefacts;
pub mod cache;
mod compile;
pub mod conda;
pub mod debian;
pub mod job;
mod pair;
mod port;
mod process;
mod profile;
pub mod python;
mod rdma_core;
pub mod rebuilt;
pub mod shape;
mod sim;
mod skip;
pub mod vm;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use compile::CProgram;
pub use pair::{Outcome, Pair, isolated_pair};
pub use port::Port;
pub use process::{CommandExt, cargo, describe, exit_code, find_program, progress, time_limited};
pub use profile::Profile;
pub use rdma_core::RdmaCore;
pub use sim::{Provider, Sim};
pub use skip::{Missing, SKIP_LOG_VARIABLE, in_ci, or_skip};

/// Returns the top folder of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in crates/")
}

/// Lists the files in `dir` that have this extension, in order of name.
pub fn files_in(dir: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).with_context(|| format!("no {}", dir.display()))? {
        let path = entry?.path();
        if path.extension().is_some_and(|found| found == extension) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
