// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Every case on rdma-core 65: one program, built against the stock header, on both providers.

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::Arguments;
use testbed::{Provider, RdmaCore};
use tests::Suite;

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let rdma = RdmaCore::latest_or_system()?;
    // An older C provider lacks much of what the cases call.
    let (suite, providers) = match rdma.release {
        RdmaCore::LATEST => (Suite::with_stock_header(&rdma)?, &Provider::BOTH[..]),
        _ => (Suite::with_our_header(&rdma)?, &[Provider::Ours][..]),
    };
    let mut trials = Vec::new();
    for &provider in providers {
        trials.extend(suite.trials(provider, &provider.to_string())?);
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}
