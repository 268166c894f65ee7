//! The project's commands. Each gets its own prerequisites, or says what to install.

mod bench;
mod demo;
mod dist;
mod evidence;
mod lint;
mod mutants;
mod oldest_rust;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Build, try and test libefa-rs
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure this provider beside the C one
    Bench(bench::Args),
    /// Run stock programs on the provider and the software device
    Demo,
    /// Make the source tarball and the Debian packages, in target/dist
    Dist(dist::Args),
    /// Check that the unit tests notice changes to the provider's safe layers
    Mutants(mutants::Args),
    /// Compare this provider with the C one over millions of calls
    Differential(evidence::DifferentialArgs),
    /// Post and poll from many threads while QPs come and go
    Threads(evidence::ThreadsArgs),
    /// Check that memory stays flat while QPs are created and destroyed
    Cycles(evidence::CyclesArgs),
    /// Run every check, or the named steps
    Test(test::Args),
    /// Build, install and remove the Debian packages, the tarball and a git clone
    TestPackages(dist::TestArgs),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Bench(args) => bench::run(&args),
        Task::Demo => demo::run(),
        Task::Dist(args) => dist::run(&args),
        Task::Mutants(args) => mutants::run(&args),
        Task::Differential(args) => evidence::differential(&args),
        Task::Threads(args) => evidence::threads(&args),
        Task::Cycles(args) => evidence::cycles(&args),
        Task::Test(args) => test::run(&args),
        Task::TestPackages(args) => dist::test(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
