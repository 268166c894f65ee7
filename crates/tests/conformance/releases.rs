// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Every case with the one `libefa.so` on each layout of libibverbs, built against our header.

use std::process::ExitCode;
use std::thread;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use testbed::{Provider, RdmaCore};
use tests::Suite;

fn trials(rdma: &RdmaCore) -> Result<Vec<Trial>> {
    Suite::with_our_header(rdma)?.trials(Provider::Ours, &format!("rdma-core-{}", rdma.release))
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let releases = RdmaCore::all()?;
    let trials = thread::scope(|scope| {
        let builds: Vec<_> = releases.iter().map(|rdma| scope.spawn(|| trials(rdma))).collect();
        builds.into_iter().map(|build| build.join().expect("a build panicked")).collect::<Result<Vec<_>>>()
    })?;
    Ok(libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit_code())
}
