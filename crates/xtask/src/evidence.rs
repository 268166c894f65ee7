//! The long runs of the `differential` crate. `cargo xtask test` has a short one of each.

use anyhow::Result;
use differential::threads::Checker;
use testbed::artefacts;

#[derive(clap::Args)]
pub struct DifferentialArgs {
    /// How many calls to compare, at least
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    calls: u64,
    /// The first seed. Each gives about 100,000 calls, and picks the device's shape
    #[arg(long, default_value_t = 0)]
    seed: u32,
}

pub fn differential(args: &DifferentialArgs) -> Result<()> {
    artefacts::build()?;
    differential::compare::long(args.seed.into(), args.calls)
}

#[derive(clap::Args)]
pub struct ThreadsArgs {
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

pub fn threads(args: &ThreadsArgs) -> Result<()> {
    let (checker, requests) = match args.under {
        None => (None, 100_000_000),
        Some(Under::Valgrind) => (Some(Checker::Valgrind), 400_000),
        Some(Under::Asan) => (Some(Checker::AddressSanitizer), 4_000_000),
        Some(Under::Tsan) => (Some(Checker::ThreadSanitizer), 2_000_000),
    };
    artefacts::build()?;
    differential::threads::stress(args.requests.unwrap_or(requests), checker)
}

#[derive(clap::Args)]
pub struct CyclesArgs {
    /// How many QPs to create and destroy with the CQ polled, and again with it never polled
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    cycles: u32,
}

pub fn cycles(args: &CyclesArgs) -> Result<()> {
    artefacts::build()?;
    differential::threads::memory(args.cycles.into())
}
