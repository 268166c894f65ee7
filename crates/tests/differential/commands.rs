// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The command line: the short checks of `cargo xtask test`, and the long runs that have commands of their own.

use anyhow::Result;
use clap::Parser;
use testbed::{artefacts, or_skip};

use crate::threads::Checker;
use crate::{compare, interleaving, ordering, survive, threads};

/// A short check's name, which is also that of its step in `cargo xtask test`, and its work.
type Check = (&'static str, fn() -> Result<()>);

const CHECKS: &[Check] = &[
    ("differential", compare::quick),
    ("failures", survive::failures),
    ("lies", survive::lies),
    ("threads", threads::quick),
    ("interleavings", interleaving::quick),
    ("ordering", ordering::on_x86_64),
    ("ordering-aarch64", ordering::on_aarch64),
];

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
struct Args {
    /// Run only this short check [default: all]
    #[arg(long, value_parser = Vec::from_iter(CHECKS.iter().map(|check| check.0)))]
    check: Option<String>,
    #[command(subcommand)]
    long_run: Option<LongRun>,
}

#[derive(clap::Subcommand)]
enum LongRun {
    /// Compare this provider with the C one over millions of calls
    Differential(DifferentialArgs),
    /// Post and poll from many threads while QPs come and go
    Threads(ThreadsArgs),
    /// Check that memory stays flat while QPs are created and destroyed
    Cycles(CyclesArgs),
    /// Stop each call at every instruction, while another call runs
    Interleavings(InterleavingsArgs),
}

pub fn run() -> Result<()> {
    let args = Args::parse();
    match &args.long_run {
        Some(LongRun::Differential(args)) => differential(args),
        Some(LongRun::Threads(args)) => threads(args),
        Some(LongRun::Cycles(args)) => cycles(args),
        Some(LongRun::Interleavings(args)) => interleavings(args),
        None => CHECKS
            .iter()
            .filter(|(name, _)| args.check.as_ref().is_none_or(|wanted| wanted == name))
            .try_for_each(|(name, work)| or_skip(name, work()).map(drop)),
    }
}

#[derive(clap::Args)]
struct DifferentialArgs {
    /// How many calls to compare, at least
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    calls: u64,
    /// The first seed. Each gives about 100,000 calls, and picks the device's shape
    #[arg(long, default_value_t = 0)]
    seed: u32,
}

fn differential(args: &DifferentialArgs) -> Result<()> {
    artefacts::build()?;
    compare::long(args.seed.into(), args.calls)
}

#[derive(clap::Args)]
struct ThreadsArgs {
    /// How many work requests to post [default: 100 million; fewer under a checker]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    requests: Option<u64>,
    /// Run under a checker. The first two also watch a device that lies
    #[arg(long, value_name = "CHECKER")]
    under: Option<Under>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Under {
    Valgrind,
    Asan,
    Tsan,
}

fn threads(args: &ThreadsArgs) -> Result<()> {
    let (checker, requests) = match args.under {
        None => (None, 100_000_000),
        Some(Under::Valgrind) => (Some(Checker::Valgrind), 400_000),
        Some(Under::Asan) => (Some(Checker::AddressSanitizer), 4_000_000),
        Some(Under::Tsan) => (Some(Checker::ThreadSanitizer), 2_000_000),
    };
    artefacts::build()?;
    threads::stress(args.requests.unwrap_or(requests), checker)
}

#[derive(clap::Args)]
struct CyclesArgs {
    /// How many QPs to create and destroy with the CQ polled, and again on CQs that are never polled
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    cycles: u32,
}

fn cycles(args: &CyclesArgs) -> Result<()> {
    artefacts::build()?;
    threads::memory(args.cycles.into())
}

#[derive(clap::Args)]
struct InterleavingsArgs {
    /// Run only the cases whose names contain this
    name: Option<String>,
    /// Try only the schedules that `cargo xtask test` does
    #[arg(long)]
    short: bool,
}

fn interleavings(args: &InterleavingsArgs) -> Result<()> {
    artefacts::build()?;
    interleaving::run(!args.short, args.name.clone())
}
