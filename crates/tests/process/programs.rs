// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The C programs of this subject, and tests that run them on both providers.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use libtest_mimic::Trial;
use testbed::{CProgram, Missing, Profile, Provider, RdmaCore, Sim, debian, or_skip};

/// Returns the path of a source file of `c/`.
pub fn source(file: &str) -> String {
    format!("crates/tests/process/c/{file}.c")
}

/// Describes the program whose cases are in this file of `c/`.
pub fn program(file: &str) -> CProgram {
    CProgram::new(file).cases().rig().source(source(file)).library("-ldl")
}

/// The same, for a file that uses `tour.h`.
pub fn touring(file: &str) -> CProgram {
    program(file).life().tap().source(source("tour"))
}

/// Adds `own_stack.h` to a tour. Its way across a guard page is just what the compiler's protection is meant to stop.
pub fn with_own_stack(program: CProgram) -> CProgram {
    program.source(source("own_stack")).flag("-fno-stack-clash-protection")
}

/// Builds the program of a file that uses `scheduler.h`.
pub fn stepping(file: &str, rdma: &RdmaCore) -> Result<PathBuf> {
    if env::consts::ARCH != "x86_64" {
        bail!(Missing("single-stepping needs an x86-64 machine".into()));
    }
    debian::ensure_program("objdump", "binutils")?;
    program(file).scheduler().build(rdma)
}

/// Describes a run in which the program plays the NIC. `keys` are the profile's, and `settings` the program's.
pub fn passive(rdma: &RdmaCore, provider: Provider, keys: &str, settings: &str) -> Result<Sim> {
    let sim = Sim::new(rdma, provider).device(&Profile::default().with(keys))?.passive();
    let sim = sim.time_limit(Duration::from_secs(300));
    let settings = settings.split_whitespace().filter_map(|setting| setting.split_once('='));
    Ok(settings.fold(sim, |sim, (key, value)| sim.setting(key, value)))
}

/// Returns what `measure` gives on the C provider, and then on ours.
pub fn on_both<T>(measure: impl Fn(Provider) -> Result<T>) -> Result<(T, T)> {
    Ok((measure(Provider::Stock)?, measure(Provider::Ours)?))
}

/// A named test that is skipped, outside CI, if it lacks a prerequisite.
pub fn trial(name: &str, rdma: &RdmaCore, run: impl FnOnce(&RdmaCore) -> Result<()> + Send + 'static) -> Trial {
    let (what, rdma) = (name.to_owned(), rdma.clone());
    tests::trial(name.to_owned(), move || or_skip(&what, run(&rdma)).map(drop))
}
