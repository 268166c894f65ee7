// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Stops one call into the provider at each instruction in turn, and lets another call run meanwhile.

use std::env;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use libtest_mimic::Arguments;
use testbed::{CProgram, CommandExt, Missing, Provider, RdmaCore, Sim, debian, describe, or_skip};
use tests::{Case, Figures, trial};

/// This limit is only there to end a hang.
const TIME_LIMIT: Duration = Duration::from_secs(3600);

#[derive(clap::Parser)]
#[command(bin_name = "cargo xtask")]
enum LongRun {
    /// Stop each call at every instruction, while another call runs
    Interleavings {
        /// Run only the cases whose names contain this
        name: Option<String>,
        /// Try only the schedules that `cargo xtask test` does
        #[arg(long)]
        short: bool,
    },
}

fn main() -> Result<ExitCode> {
    Ok(testbed::exit_code(match tests::long_run()? {
        Some(LongRun::Interleavings { name, short }) => {
            run(!short, &Arguments { filter: name, ..Arguments::default() })
        }
        None => or_skip("interleavings", run(false, &Arguments::from_args())).map(drop),
    }))
}

/// Runs the cases that `arguments` choose. An exhaustive run tries every overlap on every shape, stops at every
/// instruction, and adds schedules in which both calls are stopped.
fn run(exhaustive: bool, arguments: &Arguments) -> Result<()> {
    if env::consts::ARCH != "x86_64" {
        bail!(Missing("single-stepping needs an x86-64 machine".into()));
    }
    debian::ensure_program("objdump", "binutils")?;
    let rdma = RdmaCore::latest()?;
    let program = CProgram::new("interleaving").cases().rig().heap().scheduler().library("-ldl");
    let program = program.sources_in("crates/tests/interleavings/c")?.build(&rdma)?;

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
    let outcome = libtest_mimic::run(arguments, trials);
    ensure!(!outcome.has_failed(), "to repeat a case: cargo xtask interleavings --short NAME");
    ensure!(outcome.num_passed > 0 || arguments.list, "no case has such a name");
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
