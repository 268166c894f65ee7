// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The project's commands. Each gets its own prerequisites, or says what to install.

mod bench;
mod demo;
mod lint;
mod mutants;
mod oldest_rust;
mod packages;
mod runner;
mod subject;
mod test;
mod vm;

use std::process::ExitCode;

use clap::Parser;

/// Build, try and test libefa-rs
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure this provider beside the C one
    Bench(bench::command::Args),
    /// Run stock programs on the provider and the software device
    Demo,
    /// Make the source tarball and the Debian or the portable packages, in target/dist
    Dist(packages::Args),
    /// Check that the unit tests notice changes to the provider's safe layers
    Mutants(mutants::Args),
    /// Compare this provider with the C one over millions of calls
    Differential(subject::Args),
    /// Stop each call at every instruction, while another call runs
    Interleavings(subject::Args),
    /// Post and poll from many threads while QPs come and go
    Threads(subject::Args),
    /// Check that memory stays flat while QPs are created and destroyed
    Cycles(subject::Args),
    /// Run every check, or the named steps
    Test(test::Args),
    /// Do the work of one step, for `test`
    #[command(hide = true)]
    Step { name: String },
    /// Build, install, upgrade and remove each kind of package
    TestPackages(packages::TestArgs),
    /// Run efa-doctor's long tests, of `compare` and of 16 ranks of MPI, or those whose names contain FILTER
    TestDoctor { filter: Option<String> },
    /// Run every test that needs a virtual machine, or those whose names contain FILTER
    TestVm { filter: Option<String> },
    /// Run a command in a virtual machine, on Linux's own driver and the software device
    Vm(vm::Args),
}

fn main() -> ExitCode {
    testbed::exit_code(match Task::parse() {
        Task::Bench(args) => bench::command::run(&args),
        Task::Demo => demo::run(),
        Task::Dist(args) => packages::run(&args),
        Task::Mutants(args) => mutants::run(&args),
        Task::Differential(args) => return args.pass_to("differential", "differential"),
        Task::Interleavings(args) => return args.pass_to("interleavings", "interleavings"),
        Task::Threads(args) => return args.pass_to("robustness", "threads"),
        Task::Cycles(args) => return args.pass_to("robustness", "cycles"),
        Task::Test(args) => test::run(&args),
        Task::Step { name } => test::run_step(&name),
        Task::TestPackages(args) => packages::test(&args),
        Task::TestDoctor { filter } => subject::test_ignored("doctor", filter.as_deref()),
        Task::TestVm { filter } => vm::test(filter.as_deref()),
        Task::Vm(args) => return vm::run(&args),
    })
}
