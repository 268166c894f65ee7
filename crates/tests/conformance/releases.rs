// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Every case with the one `libefa.so` on each layout of libibverbs, built against our header.
//!
//! The releases share a case's shapes of device among them. `--include-ignored` runs every shape on each.

use std::process::ExitCode;
use std::thread;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use testbed::{Provider, RdmaCore};
use tests::{Case, Suite};

fn trials(rdma: &RdmaCore, turn: usize) -> Result<Vec<Trial>> {
    let (suite, prefix) = (Suite::with_our_header(rdma)?, format!("rdma-core-{}", rdma.release));
    let as_trial = |case: Case| {
        let is_left_to_others = !case.has_shape_of_turn(turn);
        suite.trial(case, Provider::Ours, &prefix).with_ignored_flag(is_left_to_others)
    };
    Ok(suite.cases(Provider::Ours)?.into_iter().map(as_trial).collect())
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
