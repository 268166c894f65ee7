// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Stops one call into the provider at each instruction in turn, and lets another call run meanwhile.

use std::env;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use libtest_mimic::Arguments;
use testbed::{CProgram, CommandExt, Missing, Provider, RdmaCore, Sim, debian, describe};
use tests::{Case, trial};

use crate::{Figures, source};

/// This limit is only there to end a hang.
const TIME_LIMIT: Duration = Duration::from_secs(3600);

/// The short run, in which the shapes of device share the overlaps among them.
pub fn quick() -> Result<()> {
    run(false, None)
}

/// Runs the cases whose names contain `filter`. An exhaustive run tries every overlap on every shape, stops at every
/// instruction, and adds schedules in which both calls are stopped.
pub fn run(exhaustive: bool, filter: Option<String>) -> Result<()> {
    if env::consts::ARCH != "x86_64" {
        bail!(Missing("single-stepping needs an x86-64 machine".into()));
    }
    debian::ensure_program("objdump", "binutils")?;
    let rdma = RdmaCore::latest()?;
    // Without the flag, the compiler could turn the program's own `calloc` into a call of itself.
    let program = CProgram::new("interleaving").cases().rig().flag("-fno-builtin").library("-ldl");
    let program = program.sources_in(source("interleaving"))?.build(&rdma)?;

    let figures = Arc::new(Mutex::new(Figures::default()));
    let mut trials = Vec::new();
    for line in Sim::new(&rdma, Provider::Stock).command(&program)?.arg("--list").stdout_text()?.lines() {
        for case in Case::parse(line)? {
            for &provider in providers(&case, exhaustive) {
                let (case, rdma, program, figures) = (case.clone(), rdma.clone(), program.clone(), figures.clone());
                trials.push(trial(format!("{provider}::{case}"), move || {
                    let printed = run_case(&case, Sim::new(&rdma, provider), &program, exhaustive)?;
                    if provider == Provider::Ours && !printed.is_empty() {
                        figures.lock().expect("a trial panicked").add(&printed)?;
                    }
                    Ok(())
                }));
            }
        }
    }
    let outcome = libtest_mimic::run(&Arguments { filter, quiet: !exhaustive, ..Arguments::default() }, trials);
    ensure!(!outcome.has_failed(), "to repeat a case: cargo xtask interleavings --short NAME");
    ensure!(outcome.num_passed > 0, "no case has such a name");
    figures.lock().expect("a trial panicked").print();
    Ok(())
}

/// The exhaustive run also tries the overlaps on the C provider, to show that the test demands nothing that C lacks.
fn providers(case: &Case, exhaustive: bool) -> &'static [Provider] {
    match case.name.split("::").next() {
        Some("proof") => &[Provider::Stock],
        Some("overlap") if !exhaustive => &[Provider::Ours],
        _ => &Provider::BOTH,
    }
}

/// Returns the figures that the case prints.
fn run_case(case: &Case, sim: Sim, program: &Path, exhaustive: bool) -> Result<String> {
    let sim = sim.device(&case.profile)?.passive().time_limit(TIME_LIMIT);
    let output = sim.setting("with_exhaustive", &exhaustive.to_string()).command(program)?.arg(&case.name).output()?;
    ensure!(output.status.success(), "{}", describe(&output));
    Ok(String::from_utf8(output.stdout)?)
}
