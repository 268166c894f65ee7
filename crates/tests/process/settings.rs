// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Cases that both providers must pass in an unusual process.

use std::env;
use std::process::Command;

use anyhow::{Result, bail};
use libtest_mimic::Trial;
use testbed::{CProgram, CommandExt, Missing, Provider, RdmaCore, debian, or_skip};
use tests::Suite;

use crate::programs::{program, source, touring, with_own_stack};

/// Each allocator's name, its Debian package, and its library.
const ALLOCATORS: [(&str, &str, &str); 2] = [
    ("tcmalloc", "libtcmalloc-minimal4", "libtcmalloc_minimal.so.4"),
    ("jemalloc", "libjemalloc2", "libjemalloc.so.2"),
];

/// Returns a test for each case on each provider.
pub fn trials(rdma: &RdmaCore) -> Result<Vec<Trial>> {
    // Each file is a program of its own, because some replace functions of the C library.
    let plain = [program("cancel").flag("-fexceptions"), program("fork"), program("null"), program("preempt")];
    let mut programs = Vec::from(plain.map(|program| (String::new(), program)));
    programs.push((String::new(), with_own_stack(touring("stack"))));
    programs.push(("::least".into(), touring("allocator").source(source("least_allocator"))));
    for (name, package, library) in ALLOCATORS {
        programs.extend(or_skip(name, with_allocator(package, library))?.map(|program| (format!("::{name}"), program)));
    }

    let mut trials = Vec::new();
    for (suffix, program) in programs {
        let suite = Suite::build(rdma, program)?;
        // The C provider lists the cases, so that a crash of ours at load fails those cases and no others.
        for case in suite.cases(Provider::Stock)? {
            let trial = |provider| suite.trial(case.clone(), provider, &format!("{provider}{suffix}"));
            trials.extend(Provider::BOTH.map(trial));
        }
    }
    if or_skip("the realtime poller", may_run_in_real_time())?.is_none() {
        trials.retain(|trial| !trial.name().contains("realtime"));
    }
    Ok(trials)
}

fn with_allocator(package: &str, library: &str) -> Result<CProgram> {
    debian::ensure(&[package])?;
    let library = debian::path(format!("/usr/lib/{}-linux-gnu/{library}", env::consts::ARCH));
    Ok(touring("allocator").library("-Wl,--no-as-needed").library(library))
}

fn may_run_in_real_time() -> Result<()> {
    if Command::new("chrt").args(["--fifo", "1", "true"]).stdout_text().is_err() {
        bail!(Missing("SCHED_FIFO needs root, or `ulimit -r` of 1 or more".into()));
    }
    Ok(())
}
