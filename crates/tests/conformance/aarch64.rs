// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The aarch64 build under qemu-user, on Debian's arm64 libibverbs. An emulator on x86-64 shows
//! that the code is right instruction by instruction, and nothing about Arm's memory ordering.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use libtest_mimic::Arguments;
use testbed::Provider::{Ours, Stock};
use testbed::{Pair, Provider, RdmaCore, aarch64, or_skip};
use tests::{Suite, trial};

fn pingpong(rdma: &RdmaCore, server: Provider) -> Result<()> {
    let outcome = Pair::new(rdma, server, Ours)?.ud_pingpong(&["-c", "-s", "1024", "-n", "100"])?;
    ensure!(!outcome.stdout.contains("invalid data"), "{}", outcome.stdout);
    ensure!(outcome.total("recv", "messages") == 200, "{}", outcome.stdout);
    Ok(())
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let Some(rdma) = or_skip("aarch64", aarch64::rdma_core())? else {
        return Ok(ExitCode::SUCCESS);
    };
    let mut trials = Suite::with_our_header(&rdma)?.trials(Ours, "aarch64")?;
    // Only netlink reports a driver id, and qemu-user refuses that kind of netlink socket.
    trials.retain(|trial| !trial.name().ends_with("device::the_driver_id_matches_any_part"));
    trials.extend([Ours, Stock].map(|server| {
        let rdma = rdma.clone();
        trial(format!("aarch64::ud_pingpong[{server},ours]"), move || pingpong(&rdma, server))
    }));
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}
