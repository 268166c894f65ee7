// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Every case with the one `libefa.so` on each layout of libibverbs, built against our header. The cases of
//! `c/by_release` also run on that release's own C provider.
//!
//! The releases share a case's shapes of device among them. `--include-ignored` runs every shape on each.

use std::process::ExitCode;
use std::thread;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use testbed::{CProgram, Provider, RdmaCore};
use tests::{Case, Suite};

fn trials(rdma: &RdmaCore, turn: usize) -> Result<Vec<Trial>> {
    let (suite, prefix) = (Suite::with_our_header(rdma)?, format!("rdma-core-{}", rdma.release));
    let as_trial = |case: Case| {
        let is_left_to_others = !case.has_shape_of_turn(turn);
        suite.trial(case, Provider::Ours, &prefix).with_ignored_flag(is_left_to_others)
    };
    let mut trials: Vec<_> = suite.cases(Provider::Ours)?.into_iter().map(as_trial).collect();

    let by_release = CProgram::new("by-release").cases().flag("-O0");
    let by_release = Suite::build(rdma, by_release.sources_in("crates/tests/conformance/c/by_release")?)?;
    for provider in Provider::BOTH {
        trials.extend(by_release.trials(provider, &format!("{prefix}::{provider}"))?);
    }
    Ok(trials)
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let releases = RdmaCore::all()?;
    let trials = thread::scope(|scope| {
        let builds: Vec<_> = (0..).zip(&releases).map(|(turn, rdma)| scope.spawn(move || trials(rdma, turn))).collect();
        builds.into_iter().map(|build| build.join().expect("a build panicked")).collect::<Result<Vec<_>>>()
    })?;
    Ok(libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit_code())
}
