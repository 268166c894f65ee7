// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Tests on Linux's own EFA driver, in virtual machines whose device is `efa-sim pci`.
//!
//! The tests that take long are marked as ignored. `cargo xtask test-vm` runs them too.

#[path = "../rust/cases.rs"]
mod cases;
mod command;
mod comparison;
mod conformance;
mod device;
#[path = "../rust/fixture.rs"]
mod fixture;
mod inspect;
mod lab;
mod programs;

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::Arguments;
use testbed::vm::Kernel;
use testbed::{RdmaCore, or_skip};

fn main() -> ExitCode {
    testbed::exit_code(if fixture::is_requested() { fixture::run(cases::ALL) } else { run() })
}

fn run() -> Result<()> {
    let mut arguments = Arguments::from_args();
    // Tests that follow each other share a device, and a guest keeps two processors busy by itself.
    arguments.test_threads.get_or_insert(1);
    let prepare = || Kernel::BOTH.into_iter().try_for_each(Kernel::prepare).and_then(|()| RdmaCore::latest());
    let Some(rdma) = or_skip("the virtual machines", prepare())? else { return Ok(()) };

    let mut trials = command::trials();
    trials.extend(device::trials());
    trials.extend(programs::trials());
    trials.extend(inspect::trials());
    trials.extend(comparison::trials());
    trials.extend(conformance::trials(&rdma)?);
    let conclusion = libtest_mimic::run(&arguments, trials);
    lab::close();
    anyhow::ensure!(!conclusion.has_failed(), "some tests failed");
    Ok(())
}
