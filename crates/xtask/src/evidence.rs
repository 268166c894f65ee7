//! The long runs of the `differential` crate. `cargo xtask test` has a short one of each.

use anyhow::Result;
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
