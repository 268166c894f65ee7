// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The provider survives failed calls, a device that lies, many threads and many cycles of creating and destroying.

mod faults;
mod runner;
mod threads;

use std::process::ExitCode;

use anyhow::Result;

use crate::threads::Checker;

#[derive(clap::Parser)]
#[command(bin_name = "cargo xtask")]
enum LongRun {
    /// Post and poll from many threads while QPs come and go
    Threads(ThreadsArgs),
    /// Check that memory stays flat while QPs are created and destroyed
    Cycles {
        /// How many QPs to create and destroy with the CQ polled, and again on CQs that are never polled
        #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
        cycles: u32,
    },
}

#[derive(clap::Args)]
struct ThreadsArgs {
    /// How many work requests to post [default: 100 million; fewer under a checker]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    requests: Option<u64>,
    /// Run under a checker. The first two also watch a device that lies
    #[arg(long, value_name = "CHECKER")]
    under: Option<Checker>,
}

fn main() -> Result<ExitCode> {
    Ok(match tests::long_run()? {
        Some(LongRun::Threads(args)) => testbed::exit_code(long_threads(&args)),
        Some(LongRun::Cycles { cycles }) => testbed::exit_code(threads::cycles(cycles.into())),
        None => tests::short_runs(&[
            ("failures", faults::failures),
            ("lies", faults::lies),
            ("threads", || threads::stress(4_000_000, None)),
            ("threads::cycles", || threads::cycles(2_000)),
        ]),
    })
}

fn long_threads(args: &ThreadsArgs) -> Result<()> {
    let requests = match args.under {
        None => 100_000_000,
        Some(Checker::Valgrind) => 400_000,
        Some(Checker::Asan) => 4_000_000,
        Some(Checker::Tsan) => 2_000_000,
    };
    threads::stress(args.requests.unwrap_or(requests), args.under)
}
